//! What a pull, push, export or build reports, on standard error. Only a terminal gets bars.

use std::io::{self, Write};

use dsec_protocol::api::{Report, Step, Transfer};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::output;

const BYTES: &str = "{prefix:32!} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec:>12} {eta:>3}";
const COUNT: &str = "{prefix:32!} {wide_bar} {pos}/{len} {elapsed:>3}";

/// Shows the reports of one call. Its bar goes when it is dropped.
pub struct Reporter {
    bars: MultiProgress,
    subject: String,
    /// Made by the first transfer, so that a call with nothing to move shows nothing.
    bar: Option<ProgressBar>,
    /// Whether a step's output has stopped short of the end of a line.
    in_line: bool,
}

impl Reporter {
    pub fn new(subject: &str) -> Self {
        Self::among(MultiProgress::new(), subject)
    }

    /// For one of several calls that run at once.
    pub fn among(bars: MultiProgress, subject: &str) -> Self {
        Self { bars, subject: subject.to_owned(), bar: None, in_line: false }
    }

    pub fn show(&mut self, report: Report) {
        if let Some(Step { line, text, cached }) = report.step {
            self.end_line();
            let cached = if cached { " (cached)" } else { "" };
            self.write(format!("[line {line}] {text}{cached}\n").as_bytes());
        }
        if let Some(bytes) = report.output {
            self.write(&bytes);
        }
        if let Some(warning) = report.warning {
            self.end_line();
            self.bars.suspend(|| output::note(format!("{}: {warning}", self.subject)));
        }
        if let Some(Transfer { done, total }) = report.transfer {
            self.end_line();
            let bar = self.bar.get_or_insert_with(|| add(&self.bars, BYTES, &self.subject, total));
            bar.set_length(total);
            bar.set_position(done);
        }
    }

    /// A build's transfer is over once a step has something to say.
    fn write(&mut self, bytes: &[u8]) {
        self.bar = None;
        let _ = io::stderr().write_all(bytes);
        self.in_line = bytes.last().map_or(self.in_line, |last| *last != b'\n');
    }

    fn end_line(&mut self) {
        if self.in_line {
            self.write(b"\n");
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.end_line();
    }
}

/// A bar that counts up to `total` of `what`.
pub fn counter(bars: &MultiProgress, what: &str, total: usize) -> ProgressBar {
    add(bars, COUNT, what, total as u64)
}

fn add(bars: &MultiProgress, template: &str, subject: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    let bar = ProgressBar::hidden().with_style(style).with_prefix(subject.to_owned());
    bar.set_length(total);
    bars.add(bar.with_finish(ProgressFinish::AndClear))
}
