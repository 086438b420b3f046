//! Tables that set the median of one series against another's.

use std::time::Duration;

use anyhow::Result;

use super::verdict;

pub fn print_header(unit: &str, of: &str, against: &str) {
    println!("\n| {unit} | {of} | {against} | Ratio | Target |\n|---|--:|--:|--:|---|");
}

/// Prints the medians of two series, whose ratio should be at most `target`.
pub fn print_row(name: &str, series: [Vec<f64>; 2], target: f64) {
    let [of, against] = series.map(median);
    let (ratio, outcome) = (of / against, verdict(of / against <= target));
    println!("| {name} | {of:.0} | {against:.0} | {ratio:.3} | {target}: {outcome} |");
}

pub fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Takes `samples` of each of two things, in turn.
pub fn interleave(
    samples: u32,
    mut measure: impl FnMut(usize) -> Result<f64>,
) -> Result<[Vec<f64>; 2]> {
    let mut series = [Vec::new(), Vec::new()];
    for which in (0..samples).flat_map(|_| [0, 1]) {
        series[which].push(measure(which)?);
    }
    Ok(series)
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
