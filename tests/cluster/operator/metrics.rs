//! The tests' own way of reading metrics must not hide a renamed metric.

use std::fs;

use support::{
    operator::{ABSENT_UNTIL_SAMPLED, sum_of_samples},
    project_path,
    recording::files_below,
};

#[test]
fn a_missing_metric_does_not_read_as_zero() {
    let page = r#"# TYPE moorline_peers gauge
moorline_peers{state="routed",family="ipv4"} 2
moorline_peers{state="routed",family="ipv6"} 3
moorline_peers_lost 7
"#;
    for (series, expected) in [
        ("peers", Some(5.0)),
        (r#"peers{state="routed",family="ipv6"}"#, Some(3.0)),
        (r#"peers{state="skipped""#, Some(0.0)),
        (r#"peers{status="routed""#, None),
        ("peer", None),
        ("api_writes_total", Some(0.0)),
    ] {
        assert_eq!(sum_of_samples(page, series).ok(), expected, "{series}");
    }
}

#[test]
fn metrics_that_may_be_absent_are_still_registered() {
    let src = project_path("src");
    let source: String = files_below(&src).iter().filter_map(|file| fs::read_to_string(src.join(file)).ok()).collect();
    for name in ABSENT_UNTIL_SAMPLED {
        // The library adds a counter's suffix.
        assert!(source.contains(&format!("\"{}\"", name.trim_end_matches("_total"))), "{name} is not in src/");
    }
}
