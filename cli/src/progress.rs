//! Progress of a command: a bar on a terminal, and a line now and then in a job's log.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use crate::output::{bytes, note};

const LINE_PERIOD: Duration = Duration::from_secs(15);

/// What the progress of a stage counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Measure {
    Bytes,
    /// A share of the work, which has no unit.
    Share,
    /// The stage's end is not known, as with a pipe.
    Endless,
}

pub(crate) struct Meter {
    bar: ProgressBar,
    stage: Option<(String, Measure)>,
    last_line: Instant,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self { bar: ProgressBar::no_length(), stage: None, last_line: Instant::now() }
    }

    /// Shows the bytes of a command that has one stage.
    pub(crate) fn show(&mut self, done: u64, total: u64, message: String) {
        self.show_stage("", Measure::Bytes, (done, total), message);
    }

    /// `stage` is printed before the bar. Another stage starts another estimate of the time left.
    pub(crate) fn show_stage(
        &mut self,
        stage: &str,
        measure: Measure,
        (done, total): (u64, u64),
        message: String,
    ) {
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_PERIOD {
            self.last_line = Instant::now();
            let amount = match measure {
                Measure::Bytes => format!("{} of {}  ", bytes(done), bytes(total)),
                Measure::Share => format!("{}%  ", percent(done, total)),
                Measure::Endless => String::new(),
            };
            note(format!("{stage}{amount}{message}").trim_end());
        }
        let is_new = self.stage.as_ref().is_none_or(|last| (&*last.0, last.1) != (stage, measure));
        if is_new {
            self.stage = Some((stage.into(), measure));
            self.bar.set_style(style(stage, measure));
        }
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.bar.set_message(message);
        if is_new {
            self.bar.reset_eta();
            self.bar.force_draw();
        }
    }
}

/// A bar is cleared once its work is over, so one that is seen never shows 100%.
fn percent(done: u64, total: u64) -> u128 {
    (u128::from(done) * 100 / u128::from(total.max(1))).min(99)
}

fn style(stage: &str, measure: Measure) -> ProgressStyle {
    let template = match measure {
        Measure::Bytes => "{bar:20} {share:>2}%  {decimal_bytes_per_sec}  {eta} left  {msg}",
        Measure::Share => "{bar:20} {share:>2}%  {eta} left  {msg}",
        Measure::Endless => "{elapsed} so far  {msg}",
    };
    let share = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let _ = write!(out, "{}", percent(state.pos(), state.len().unwrap_or(0)));
    };
    let style = ProgressStyle::with_template(&format!("{stage}{template}"));
    style.unwrap_or_else(|_| ProgressStyle::default_bar()).with_key("share", share)
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
