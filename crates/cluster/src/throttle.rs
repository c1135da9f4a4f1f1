//! Honours `Retry-After`. An overloaded API server gives it only as a header, which kube's errors lose.

use std::time::Duration;

use http::{Request, Response, header::RETRY_AFTER};
use kube::{Client, client::Body};
use serde_json::json;

use crate::error::LONGEST_RETRY_AFTER;

/// Seconds of pauses that fit in the shortest limit of a call. A longer pause is the caller's.
const PATIENCE: u32 = 3;

pub(crate) fn honouring_retry_after(client: Client) -> Client {
    let namespace = client.default_namespace().to_owned();
    Client::new(tower::service_fn(move |request| send(client.clone(), request)), namespace)
}

async fn send(client: Client, request: Request<Body>) -> kube::Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let (body, mut waited) = (body.collect_bytes().await?, 0);
    loop {
        let response = client.send(Request::from_parts(head.clone(), body.clone().into())).await?;
        let Some(seconds) = pause_asked(&response) else { return Ok(response) };
        waited += seconds;
        if waited > PATIENCE {
            let status = json!({
                "code": response.status().as_u16(),
                "message": "it is busy",
                "details": {"retryAfterSeconds": seconds},
            });
            return Err(serde_json::from_value(status).map_or_else(kube::Error::SerdeError, kube::Error::Api));
        }
        tokio::time::sleep(Duration::from_secs(seconds.into())).await;
    }
}

/// Only for the answers that say that nothing was done.
fn pause_asked<B>(response: &Response<B>) -> Option<u32> {
    let header =
        response.headers().get(RETRY_AFTER).filter(|_| matches!(response.status().as_u16(), 429 | 503));
    Some(header?.to_str().ok()?.trim().parse::<u32>().ok()?.clamp(1, LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_is_never_zero_nor_endless() {
        for (code, header, pause) in [
            (429, "32", Some(32)),
            (503, "0", Some(1)),
            (429, "86400", Some(60)),
            (429, "soon", None),
            (500, "1", None),
            (200, "1", None),
        ] {
            let response = Response::builder().status(code).header(RETRY_AFTER, header).body(()).unwrap();
            assert_eq!(pause_asked(&response), pause, "{code} {header}");
        }
    }
}
