//! Durations in resources and flags. kube's own type allows negative values, and prints `24h` as `86400s`.

use std::{borrow::Cow, fmt, str::FromStr, time};

use k8s_openapi::jiff::SignedDuration;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// Ten years. With this bound, adding a duration to a timestamp or an instant cannot overflow.
const MAX_SECONDS: u32 = 87_600 * 3600;

/// A whole number of seconds, written like `30s`, `24h` or `1h30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Duration(u32);

impl From<Duration> for time::Duration {
    fn from(duration: Duration) -> Self {
        Self::from_secs(duration.0.into())
    }
}

impl FromStr for Duration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = match text.trim() {
            "0" => Some(SignedDuration::ZERO),
            text => text.parse().ok(),
        };
        parsed
            .filter(|duration| duration.subsec_nanos() == 0)
            .and_then(|duration| u32::try_from(duration.as_secs()).ok())
            .filter(|seconds| *seconds <= MAX_SECONDS)
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not whole seconds up to 87600h; write it like 30s, 24h or 1h30m"))
    }
}

impl TryFrom<String> for Duration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Duration> for String {
    fn from(duration: Duration) -> Self {
        duration.to_string()
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == 0 {
            return f.write_str("0s");
        }
        [(self.0 / 3600, 'h'), (self.0 / 60 % 60, 'm'), (self.0 % 60, 's')]
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}

impl JsonSchema for Duration {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 32,
            "x-kubernetes-validations": [{
                "rule": "self == '0' || (self != '' && self.matches('^([0-9]{1,5}h)?([0-9]{1,7}m)?([0-9]{1,9}s)?$') \
                         && duration(self) <= duration('87600h'))",
                "message": "must be hours, minutes and seconds, such as 30s, 24h or 1h30m, and at most 87600h",
            }],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_written_back_in_their_shortest_form() {
        for (text, shortest) in [("0", "0s"), ("90m", "1h30m"), ("24h0m0s", "24h"), ("61s", "1m1s")] {
            assert_eq!(text.parse::<Duration>().unwrap().to_string(), shortest);
        }
    }

    #[test]
    fn negative_fractional_huge_and_unitless_durations_are_refused() {
        for text in ["-5s", "500ms", "87601h", "30", "", "soon"] {
            assert!(text.parse::<Duration>().is_err(), "{text:?}");
        }
    }
}
