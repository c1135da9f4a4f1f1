use jiff::{Timestamp, civil::Time, tz::TimeZone};
use serde::{Deserialize, Deserializer, de::Error};

/// A time of the week in which nodes may start. One that does not end after its start runs past midnight.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// Those on which it opens. None means all.
    #[serde(default)]
    days: Vec<Day>,
    start_time: Time,
    end_time: Time,
    #[serde(default = "utc", deserialize_with = "time_zone")]
    time_zone: TimeZone,
}

#[derive(Clone, Copy, Debug, Deserialize)]
enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

impl Window {
    pub fn is_open(&self, now: Timestamp) -> bool {
        let now = self.time_zone.to_datetime(now);
        let opens = |days_ago| {
            let day = now.weekday().wrapping_sub(days_ago).to_monday_zero_offset();
            self.days.is_empty() || self.days.iter().any(|&own| own as i8 == day)
        };
        let (has_started, has_ended) = (self.start_time <= now.time(), self.end_time <= now.time());
        match self.start_time < self.end_time {
            true => opens(0) && has_started && !has_ended,
            false => (opens(0) && has_started) || (opens(1) && !has_ended),
        }
    }
}

fn utc() -> TimeZone {
    TimeZone::UTC
}

fn time_zone<'de, D: Deserializer<'de>>(text: D) -> Result<TimeZone, D::Error> {
    TimeZone::get(String::deserialize(text)?.trim()).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_window_follows_its_zone_and_runs_past_midnight() {
        let night =
            json!({"days": ["Fri"], "startTime": "22:00", "endTime": "04:00", "timeZone": "europe/berlin"});
        let day = json!({"startTime": "09:00", "endTime": "17:00"});
        for (window, now, is_open) in [
            (&night, "2027-01-01T20:59:59Z", false),
            (&night, "2027-01-01T21:00:00Z", true),
            (&night, "2027-01-02T02:59:00Z", true),
            (&night, "2027-01-02T03:00:00Z", false),
            (&night, "2027-01-01T02:00:00Z", false),
            (&night, "2027-07-02T20:00:00Z", true),
            (&day, "2027-01-03T09:00:00Z", true),
            (&day, "2027-01-03T17:00:00Z", false),
        ] {
            assert_eq!(Window::deserialize(window).unwrap().is_open(now.parse().unwrap()), is_open, "{now}");
        }
    }
}
