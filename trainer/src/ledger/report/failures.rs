//! What each failure has cost, and where the next job's state came from.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::ledger::{Base, Item, Phase, RecordedJob};

const HOSTS_SHOWN: usize = 8;

/// A job that failed, and the start of the next.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Recovery {
    /// The job that failed, and the last step that it is known to have taken.
    pub job: u64,
    pub step: u64,
    /// The step from which the next went on.
    pub resumed_step: u64,
    pub lost_steps: u64,
    /// The time that training was set back by, which is the sum of the next three.
    pub seconds: f64,
    pub lost_step_seconds: f64,
    /// From the job's last step until the next job began.
    pub down_seconds: f64,
    pub starting_seconds: f64,
    /// Whether the state was in no store yet.
    pub from_snapshot: bool,
    /// The bytes of tensors that all ranks read, by source. They are unknown for older jobs.
    pub local_bytes: Option<u64>,
    pub peer_bytes: Option<u64>,
    pub store_bytes: Option<u64>,
    /// A newer snapshot that lacked a part.
    pub incomplete_step: Option<u64>,
    #[serde(skip)]
    has_state: bool,
}

impl Recovery {
    /// The `next` job has thrown away so many steps on record, which took `lost_step_seconds`.
    pub fn of(
        failed: &RecordedJob,
        next: &RecordedJob,
        lost_steps: u64,
        lost_step_seconds: f64,
    ) -> Self {
        let Base { step: resumed_step, origin, id, from, .. } = &next.job.base;
        let incomplete_step = origin.and_then(|it| it.incomplete_step);
        let recorded = failed.standing().step.max(*resumed_step);
        let step = recorded.max(incomplete_step.unwrap_or(0));
        let mut rows = failed.segments.iter().flat_map(|(_, segment)| &segment.steps);
        let stopped = rows.next_back().map_or_else(|| ready_at(failed), |row| row.time);
        let between = |from: u64, to: u64| to.saturating_sub(from) as f64 / 1e3;
        let down_seconds = between(stopped, next.job.began);
        let starting_seconds = between(next.job.began, ready_at(next));
        Self {
            job: failed.number,
            step,
            resumed_step: *resumed_step,
            lost_steps: lost_steps.saturating_add(step - recorded),
            seconds: lost_step_seconds + down_seconds + starting_seconds,
            lost_step_seconds,
            down_seconds,
            starting_seconds,
            from_snapshot: origin.is_some_and(|it| it.is_snapshot),
            local_bytes: origin.map(|it| it.local_bytes),
            peer_bytes: origin.map(|it| it.peer_bytes),
            store_bytes: origin.map(|it| it.store_bytes),
            incomplete_step,
            has_state: id.is_some() || from.is_some(),
        }
    }

    /// Where the state came from, in words.
    pub fn source(&self) -> String {
        let bytes = [self.local_bytes, self.peer_bytes, self.store_bytes].map(|it| it.unwrap_or(0));
        let all: f64 = bytes.iter().map(|it| *it as f64).sum();
        let sources = ["own node", "peers", "store"].into_iter().zip(bytes).filter(|it| it.1 > 0);
        let share = |(name, bytes)| format!("{name} {:.0}%", 100.0 * bytes as f64 / all);
        let shares = Vec::from_iter(sources.map(share)).join(", ");
        let what = match (self.has_state, self.from_snapshot) {
            (false, _) => "the run's beginning",
            (true, true) => "a snapshot",
            (true, false) => "a checkpoint",
        };
        let shares = if shares.is_empty() { shares } else { format!(" ({shares})") };
        let missed = self.incomplete_step.map(|step| format!("; step {step} lacked a part"));
        format!("{what}{shares}{}", missed.unwrap_or_default())
    }
}

/// Names the hosts of a failed job that the next one lacks, if any. A dead node records nothing, so
/// the failure's own reason is usually a survivor's.
pub(super) fn lost_hosts(failed: &RecordedJob, next: &RecordedJob) -> Option<String> {
    let [before, after] =
        [failed, next].map(|it| BTreeSet::from_iter(it.job.ranks.iter().map(|rank| &*rank.host)));
    let lost = Vec::from_iter(before.difference(&after).copied());
    let (shown, more) = lost.split_at(lost.len().min(HOSTS_SHOWN));
    let more = if more.is_empty() { String::new() } else { format!(" and {} more", more.len()) };
    (!lost.is_empty()).then(|| format!("it has lost host {}{more}", shown.join(", ")))
}

/// When a job's first step began.
fn ready_at(recorded: &RecordedJob) -> u64 {
    let starting = recorded.items().find_map(|item| match item {
        Item::Step(0, row) => Some((row.times.seconds(Phase::Start) * 1e3) as u64),
        _ => None,
    });
    starting.map_or(recorded.job.standing.time, |it| recorded.job.began.saturating_add(it))
}
