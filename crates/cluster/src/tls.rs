//! Client certificates of X.509 version 1, which MicroK8s makes and kubectl takes.

use std::sync::Arc;

use kube::{Client, Config};
use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, KeyProvider},
    pki_types::PrivateKeyDer,
    sign::{Signer, SigningKey},
};

pub fn client(config: Config) -> kube::Result<Client> {
    // It fails if an earlier call has installed it.
    let _ = CryptoProvider { key_provider: &Keys, ..ring() }.install_default();
    Client::try_from(config)
}

#[expect(deprecated, reason = "kube is built with it")]
fn ring() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

#[derive(Debug)]
struct Keys;

/// rustls parses our own certificate only to match it with a key that shows its public half. This one does not.
#[derive(Debug)]
struct Unmatched(Arc<dyn SigningKey>);

impl KeyProvider for Keys {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        Ok(Arc::new(Unmatched(ring().key_provider.load_private_key(key)?)))
    }
}

impl SigningKey for Unmatched {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
