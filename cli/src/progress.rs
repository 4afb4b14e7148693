//! Progress through bytes: a bar on a terminal, and a line now and then in a job's log.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::output::{bytes, note};

const LINE_PERIOD: Duration = Duration::from_secs(15);

pub(crate) struct Meter {
    bar: ProgressBar,
    last_line: Instant,
}

impl Meter {
    pub(crate) fn new() -> Self {
        let template = "{bar:30} {percent:>3}%  {decimal_bytes_per_sec}  {eta} left  {msg}";
        let style = ProgressStyle::with_template(template);
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        Self { bar: ProgressBar::no_length().with_style(style), last_line: Instant::now() }
    }

    pub(crate) fn show(&mut self, done: u64, total: u64, message: String) {
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_PERIOD {
            self.last_line = Instant::now();
            note(format!("{} of {}  {message}", bytes(done), bytes(total)).trim_end());
        }
        self.bar.set_length(total);
        self.bar.set_position(done);
        self.bar.set_message(message);
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
