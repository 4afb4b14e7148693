//! One pass through a ledger: which steps were kept, and where the time went.

use std::collections::BTreeMap;

use serde::Serialize;

use super::failures::{Recovery, lost_hosts};
use crate::ledger::{
    Base, EventKind, Item, Ledger, LedgerEvent, Phase, PhaseTimes, RecordedJob, RunState, StepRow,
};

/// Seconds, which add up to the wall time.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct TimeSpent {
    pub compute: f64,
    pub data: f64,
    pub saves: f64,
    pub validation: f64,
    pub supervision: f64,
    /// All the time of the steps that a restart or a rewind has thrown away.
    pub redone: f64,
    /// Starting and loading.
    pub starting: f64,
    /// From one job's last record to the start of the next.
    pub between_jobs: f64,
}

impl TimeSpent {
    pub fn named(&self) -> [(&'static str, f64); 8] {
        [
            ("Computing", self.compute),
            ("Waiting for data", self.data),
            ("Blocked by saves", self.saves),
            ("Validating", self.validation),
            ("Supervising", self.supervision),
            ("Steps that were lost", self.redone),
            ("Starting and loading", self.starting),
            ("Between jobs", self.between_jobs),
        ]
    }
}

/// A step that the model still has in it.
pub(super) struct Kept<'a> {
    pub row: &'a StepRow,
    /// All that the model has been trained on by its end.
    pub tokens: u64,
    /// The seconds that the job's devices would need for it at their peak.
    pub least_seconds: Option<f64>,
}

/// Something that a reader should know of.
#[derive(Clone, Debug, Serialize)]
pub(super) struct Incident {
    pub kind: &'static str,
    pub job: u64,
    pub step: u64,
    /// Since the run began.
    pub seconds: f64,
    pub what: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss: Option<f32>,
}

/// Pairs of a moment or a step, and a figure.
pub(super) type Points = Vec<(f64, f64)>;

#[derive(Default)]
pub(super) struct Curves {
    /// The step, the tokens by its end, and the loss, for each kept step that has one.
    pub losses: Vec<(u64, u64, f32)>,
    pub validation: BTreeMap<String, Points>,
    /// The age of the newest durable checkpoint, just before and after each change.
    pub ages: Points,
    /// The median and the 99th percentile of reads, and the same of writes.
    pub latencies: [Points; 4],
}

#[derive(Default)]
pub(super) struct Account<'a> {
    pub kept: Vec<Kept<'a>>,
    pub lost_steps: u64,
    pub parts: TimeSpent,
    /// By the clocks of the jobs' first ranks, and so apart from `parts`.
    pub wall_seconds: f64,
    pub failures: Vec<Recovery>,
    pub incidents: Vec<Incident>,
    pub curves: Curves,
    pub tokens: u64,
    began: u64,
    /// The end of the last thing that has been counted.
    time: u64,
    /// When the state of the newest durable checkpoint was taken.
    durable: u64,
}

impl<'a> Account<'a> {
    pub fn of(ledger: &'a Ledger) -> Self {
        let began = ledger.jobs[0].job.began;
        let mut account = Self { began, time: began, durable: began, ..Self::default() };
        (0..ledger.jobs.len()).for_each(|at| account.add_job(&ledger.jobs, at));
        account.age_becomes(account.time, account.durable);
        account.wall_seconds += account.moment(account.time);
        let mut times = PhaseTimes::default();
        account.kept.iter().for_each(|kept| times.add(&kept.row.times));
        account.spend(&times);
        let with_loss = |it: &Kept| Some((it.row.step, it.tokens, it.row.loss?));
        account.curves.losses = account.kept.iter().filter_map(with_loss).collect();
        account
    }

    fn moment(&self, time: u64) -> f64 {
        (time as f64 - self.began as f64) / 1e3
    }

    /// Counts all but the start.
    fn spend(&mut self, times: &PhaseTimes) {
        self.parts.compute += times.seconds(Phase::Compute);
        self.parts.data += times.seconds(Phase::Data);
        self.parts.saves += times.seconds(Phase::Save);
        self.parts.validation += times.seconds(Phase::Validation);
        self.parts.supervision += times.seconds(Phase::Supervision);
    }

    /// Adds the job with the index `at`, of the run's `jobs`.
    fn add_job(&mut self, jobs: &'a [RecordedJob], at: usize) {
        let recorded = &jobs[at];
        let (job, number) = (&recorded.job, recorded.number);
        // A job that takes over starts while the other still runs, and both count.
        let gap = self.moment(job.began) - self.moment(self.time);
        self.parts.between_jobs += gap.max(0.0);
        self.wall_seconds -= gap.min(0.0);
        self.time = job.began;
        let (lost_steps, seconds) = self.go_back(&job.base, job.began);
        let has_failed =
            |it: &&RecordedJob| matches!(it.standing().state, RunState::Running | RunState::Failed);
        let failed = jobs[..at].last().filter(has_failed);
        if let Some(failed) = failed {
            let recovery = Recovery::of(failed, recorded, lost_steps, seconds);
            // It knows of steps that the ledger lacks.
            self.lost_steps = self.lost_steps.saturating_add(recovery.lost_steps - lost_steps);
            self.failures.push(recovery);
        }
        if at > 0 {
            let ranks = job.ranks.len();
            let mut what = vec![format!("Job {number} goes on from here, on {ranks} rank(s)")];
            what.extend(failed.and_then(|failed| lost_hosts(failed, recorded)));
            what.extend(job.changes.iter().cloned());
            self.add_incident("restart", number, job.base.step, job.began, what.join("; "));
        }
        let peak = job.peak_flops.map(|peak| peak * job.ranks.len() as f64);
        let seconds_a_token = job.flops_per_token.zip(peak).map(|(work, peak)| work / peak);
        for item in recorded.items() {
            match item {
                Item::Step(_, row) => {
                    (self.time, self.tokens) = (row.time, self.tokens.saturating_add(row.tokens));
                    self.parts.starting += row.times.seconds(Phase::Start);
                    let least_seconds = seconds_a_token.map(|each| each * row.tokens as f64);
                    self.kept.push(Kept { row, tokens: self.tokens, least_seconds });
                }
                Item::Event(event) => self.event(recorded, event),
            }
        }
        let status = recorded.status();
        let reason = status.reason.or((at + 1 < jobs.len() && status.state == RunState::Running)
            .then(|| "it was killed, or replaced".into()));
        if let Some(reason) = reason {
            let stopped = status.state == RunState::Stopped;
            let (kind, how) =
                if stopped { ("stop", "was stopped by") } else { ("failure", "failed:") };
            self.add_incident(
                kind,
                number,
                status.step,
                self.time,
                format!("Job {number} {how} {reason}"),
            );
        }
    }

    fn event(&mut self, recorded: &RecordedJob, LedgerEvent { time, kind, .. }: &'a LedgerEvent) {
        let (job, moment) = (recorded.number, self.moment(*time));
        match kind {
            EventKind::Saved { taken, seconds, .. } => {
                self.age_becomes(taken.saturating_add((seconds * 1e3) as u64), *taken);
            }
            EventKind::Spike { step, loss, usual } => {
                let what = match loss.zip(*usual) {
                    Some((loss, usual)) => {
                        format!("The loss is {loss:.4}, where {usual:.4} is usual")
                    }
                    None => "The loss, the gradient or the weights are not finite".into(),
                };
                self.add_incident("spike", job, *step, *time, what).loss = *loss;
            }
            EventKind::Rewound { base, skip: (first, last), .. } => {
                self.go_back(base, *time);
                let what = format!("The run goes back here, and skips steps {first} to {last}");
                self.add_incident("rewind", job, base.step, *time, what);
            }
            EventKind::Straggler { step, rank, seconds } => {
                let host = recorded.job.ranks.get(*rank).map_or("?", |placement| &placement.host);
                let lost = seconds * 1e3;
                let what = format!("Rank {rank} on {host} is a straggler, by {lost:.1} ms a step");
                self.add_incident("straggler", job, *step, *time, what).rank = Some(*rank);
            }
            EventKind::Validated { step, losses } => {
                for (source, loss) in losses {
                    let point = loss.map(|loss| (*step as f64, loss.into()));
                    self.curves.validation.entry(source.clone()).or_default().extend(point);
                }
            }
            EventKind::Latency { read, write } => {
                let figures = [read, write].map(|it| [it.map(|it| it.0), it.map(|it| it.1)]);
                for (points, figure) in self.curves.latencies.iter_mut().zip(figures.as_flattened())
                {
                    points.extend(figure.map(|seconds| (moment, seconds.into())));
                }
            }
            EventKind::Ended { times, lost } => {
                self.time = *time;
                self.parts.starting += times.seconds(Phase::Start) + lost.seconds(Phase::Start);
                self.parts.redone += lost.step_seconds();
                self.spend(times);
            }
            EventKind::Unknown => {}
        }
    }

    /// Gives the number of the steps that are thrown away, and their seconds.
    fn go_back(&mut self, base: &Base, time: u64) -> (u64, f64) {
        let (mut steps, mut seconds) = (0, 0.0);
        while let Some(lost) = self.kept.pop_if(|kept| kept.row.step > base.step) {
            seconds += lost.row.times.step_seconds();
            steps += 1;
        }
        self.parts.redone += seconds;
        self.lost_steps = self.lost_steps.saturating_add(steps);
        for points in self.curves.validation.values_mut() {
            points.retain(|(step, _)| *step <= base.step as f64);
        }
        self.tokens = base.tokens;
        // The step's own time is finer than its checkpoint's.
        let own = self.kept.last().filter(|kept| kept.row.step == base.step);
        let taken = own.map(|kept| kept.row.time).or(base.id.as_ref().map(|_| base.time));
        if !base.origin.is_some_and(|origin| origin.is_snapshot) {
            self.age_becomes(time, taken.unwrap_or(time));
        }
        (steps, seconds)
    }

    fn age_becomes(&mut self, time: u64, taken: u64) {
        let moment = self.moment(time).max(self.curves.ages.last().map_or(0.0, |(last, _)| *last));
        let ages =
            [self.durable, taken].map(|taken| (moment, (moment - self.moment(taken)).max(0.0)));
        self.curves.ages.extend(ages);
        self.durable = taken;
    }

    fn add_incident(
        &mut self,
        kind: &'static str,
        job: u64,
        step: u64,
        time: u64,
        what: String,
    ) -> &mut Incident {
        let seconds = self.moment(time);
        self.incidents.push_mut(Incident { kind, job, step, seconds, what, rank: None, loss: None })
    }
}
