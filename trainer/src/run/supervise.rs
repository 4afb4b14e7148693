//! A round: the ranks' steps are recorded and judged, and the job saves, goes back or ends.

use std::time::{Duration, Instant};

use serde_json::{Map, json};
use shardmill_ckpt::LoadOptions;
use shardmill_loader::Loader;
use shardmill_store::{Error, ErrorKind, Latency, Result, log::Status};

use super::{
    Run, Trainee,
    orders::{Orders, requested_stop},
    progress::PROGRESS,
    round::{Message, Taken, combine, steps_in_a_round},
    saves::{MAIN, SETTINGS},
    spikes::way_back,
    with_loader,
};
use crate::{
    Event, StepReport,
    ledger::{Happened, Phase, State, figure},
    ranks::Stop,
};

const GAUGE_PERIOD: Duration = Duration::from_secs(10);

/// A step after which the state should not be kept.
struct Alarm {
    step: u64,
    /// What is wrong, for people.
    what: String,
    /// Whether it holds NaN or infinity, and so cannot go on.
    is_ruined: bool,
}

impl Run {
    pub(super) fn round(
        &mut self,
        trainee: &mut dyn Trainee,
        leaving: Option<&str>,
    ) -> Result<(), Stop> {
        self.clock.enter(Phase::Supervision);
        let message = self.acknowledge(trainee).and_then(|()| self.message(leaving));
        let all = self.gather(message)?;
        let taken = combine(&self.seats, &all).map_err(Stop::Together)?;
        self.entries.clear();
        self.round_steps = steps_in_a_round(&all, &taken);
        let (has_stepped, mut alarm) = (!taken.is_empty(), None);
        for step in taken {
            // The steps after an alarm are lost with it.
            alarm = alarm.or_else(|| self.judge(&step));
            self.enter(step, alarm.is_none(), trainee);
        }
        if let Some(error) = self.trouble.take_if(|error| error.kind() == ErrorKind::Interrupted) {
            return Err(Stop::Alone(error));
        }
        if self.gauged.0.elapsed() > GAUGE_PERIOD {
            self.gauge(trainee).map_err(Stop::Alone)?;
        }

        let stop = all.iter().find_map(|message| message.stop.clone());
        let is_asked = all.iter().any(|message| message.is_asked);
        // A run that may have to go back needs somewhere to go.
        let needs_base = self.plan.supervision.max_rewinds > 0 && self.saves.newest.is_none();
        let is_due = std::mem::take(&mut self.is_due) || all.iter().any(|message| message.is_time);
        let is_last = stop.is_some() || self.upcoming(trainee)?.is_none();
        let is_new = self.totals.steps > 0 && self.saves.newest != Some(self.step);
        if alarm.is_none() && self.replay.is_none() && is_new {
            if is_last || is_asked || is_due || needs_base {
                alarm = self.save(trainee, is_asked || needs_base)?;
            } else if has_stepped && !self.saves.is_tried {
                self.try_saving(trainee)?;
            }
        }
        if let Some(alarm) = alarm {
            self.go_back(trainee, &alarm)?;
        } else if is_asked && self.replay.is_none() {
            self.settle(trainee, Phase::Save)?;
            self.orders.iter().for_each(Orders::saved);
        }
        let has_more = self.upcoming(trainee)?.is_some();
        if stop.is_some() || !has_more {
            return self.finish(trainee, stop.filter(|_| has_more));
        }
        Ok(())
    }

    fn message(&mut self, leaving: Option<&str>) -> Result<Message> {
        let (orders, age) = (self.orders.as_ref(), self.clock.age());
        let round: f64 = self.entries.iter().map(|entry| entry.times.step_seconds()).sum();
        // The next chance to stop is a round away, and the last save may be slower than the others.
        let is_late = |limit: &f64| age + 2.0 * (round + self.cadence.latency) >= *limit;
        let late = self.plan.supervision.time_limit.filter(is_late).map(|_| "its time limit");
        let ordered = orders.map(Orders::stop).transpose()?.flatten();
        Ok(Message {
            entries: self.entries.clone(),
            stop: ordered.or(requested_stop()).or(late.or(leaving).map(String::from)),
            is_time: orders.is_some() && !self.saves.is_busy() && self.cadence.is_due_by(age),
            is_asked: orders.is_some_and(Orders::save),
            exchange: self.exchange,
        })
    }

    /// Tells of the saves that have become durable.
    pub(super) fn acknowledge(&mut self, trainee: &mut dyn Trainee) -> Result<()> {
        if let Some(seconds) = self.saves.poll_trial()? {
            self.cadence.latency = seconds;
        }
        while let Some((saved, taken)) = self.saves.poll()? {
            let (step, id, seconds) = (saved.step, saved.id.clone(), saved.seconds);
            self.cadence.latency = seconds;
            if let Some(ledger) = &self.ledger {
                ledger.note(Happened::Saved { step, id, taken, seconds });
                ledger.update(|segment| segment.standing.durable_step = Some(step));
                ledger.flush();
            }
            trainee.observe(Event::Saved(&saved))?;
        }
        Ok(())
    }

    fn judge(&mut self, taken: &Taken) -> Option<Alarm> {
        let (step, care) = (taken.row.step, &self.plan.supervision);
        if self.replay.is_some() {
            return None;
        }
        if !taken.is_finite {
            self.note(Happened::Spike { step, loss: None, usual: None });
            let [loss, norm] = [taken.loss, taken.grad_norm]
                .map(|figure| figure.map_or("unknown".into(), |figure| figure.to_string()));
            let what = format!("has diverged, with a loss of {loss} and a gradient norm of {norm}");
            return Some(Alarm { step, what, is_ruined: true });
        }
        let loss = taken.loss.filter(|_| taken.loss_tokens > 0)?;
        let usual = self.progress.losses.judge(loss, care.spike_rise);
        let was_spiking = std::mem::replace(&mut self.is_spiking, usual.is_some());
        let usual = usual.filter(|_| !was_spiking)?;
        self.note(Happened::Spike { step, loss: figure(loss), usual: figure(usual) });
        let what = format!("is a spike, with a loss of {loss:.4} where {usual:.4} is usual");
        if self.skips.len() < care.max_rewinds as usize && self.saves.newest.is_some() {
            return Some(Alarm { step, what, is_ruined: false });
        }
        let run_dir = &self.plan.run_dir;
        self.warn(&format!("step {step} {what}; see `shardmill blame {run_dir} --step {step}`"));
        None
    }

    /// Puts a step into the ledger and, if it `counts`, tells of it.
    fn enter(&mut self, taken: Taken, counts: bool, trainee: &mut dyn Trainee) {
        let Taken { row, detail, validation, .. } = taken;
        let (step, seconds) = (row.step, row.times.step_seconds());
        let report = StepReport {
            step,
            loss: taken.loss.unwrap_or(f64::NAN),
            grad_norm: taken.grad_norm.unwrap_or(f64::NAN),
            lr: taken.lr.unwrap_or(f64::NAN),
            tokens: row.tokens,
            loss_tokens: taken.loss_tokens,
            tokens_per_second: row.tokens as f64 / seconds,
            seconds,
            data_wait_seconds: row.times.seconds(Phase::Data),
            save_blocked_seconds: row.times.seconds(Phase::Save),
            saved_step: self.saves.durable,
            mfu: self.seconds_a_token.map(|least| least * row.tokens as f64 / seconds),
            validation,
        };
        self.totals.add(&report);
        self.progress.tokens = self.progress.tokens.saturating_add(row.tokens);
        self.cadence.cost += report.save_blocked_seconds;
        if let Some(replay) = &mut self.replay {
            replay.compare(&self.seats, &row, &detail);
        } else if let Some(ledger) = &self.ledger {
            for (rank, seconds) in self.stragglers.judge(&detail.ranks, seconds) {
                let (host, lost) = (&self.seats[rank].host, seconds * 1e3);
                log::warn!("rank {rank} on {host} is a straggler, by {lost:.1} ms a step or more");
                ledger.note(Happened::Straggler { step, rank, seconds });
            }
            ledger.step(row, detail);
            if !report.validation.is_empty() {
                let losses = report.validation.iter().map(|(name, &it)| (name.clone(), figure(it)));
                ledger.note(Happened::Validated { step, losses: losses.collect() });
            }
        }
        if counts && self.trouble.is_none() {
            self.trouble = trainee.observe(Event::Stepped(&report)).err();
        }
    }

    /// Brings the tokens by source up to date, and notes how quick storage has been.
    fn gauge(&mut self, trainee: &mut dyn Trainee) -> Result<()> {
        let Some(ledger) = &self.ledger else { return Ok(()) };
        let (progress, step) = (&mut self.progress, self.step);
        let reads = with_loader(trainee, |loader: &mut Loader| {
            progress.count(loader, step);
            Ok(loader.storage_stats().read.latency)
        })?;
        ledger.update(|segment| segment.sources.clone_from(&progress.sources));
        let now = [reads, self.saves.checkpointer.stats().store.write.latency];
        let [read, write] = [0, 1].map(|kind| {
            let recent: Latency = now[kind].since(&self.gauged.1[kind]);
            let [median, tail] = [0.5, 0.99].map(|share| recent.quantile(share).as_secs_f32());
            (tail > 0.0).then_some((median, tail))
        });
        if read.or(write).is_some() {
            ledger.note(Happened::Latency { read, write });
        }
        self.gauged = (Instant::now(), now);
        Ok(())
    }

    /// Starts a save, unless the weights are ruined.
    fn save(&mut self, trainee: &mut dyn Trainee, milestone: bool) -> Result<Option<Alarm>, Stop> {
        let step = self.step;
        self.clock.enter(Phase::Save);
        // The last update may have made NaN of finite figures.
        let finite = self.gauge(trainee).and_then(|()| trainee.is_finite());
        if let Some(rank) = self.gather(finite)?.iter().position(|finite| !finite) {
            self.note(Happened::Spike { step, loss: None, usual: None });
            let what = format!("has diverged, leaving weights that are not finite on rank {rank}");
            return Ok(Some(Alarm { step, what, is_ruined: true }));
        }
        // The ledger should be no older than a checkpoint.
        self.ledger.iter().for_each(|ledger| ledger.flush());
        self.forecast();
        self.cadence.saving(self.clock.age());
        let settings = (SETTINGS.into(), self.plan.settings.clone().into());
        let metadata = Map::from_iter([settings, (PROGRESS.into(), json!(self.progress))]);
        let started = self.saves.start(step, milestone, &metadata, trainee);
        // A back end has no way to wait for that itself.
        let is_builtin = self.plan.builtin;
        let started =
            started.and_then(|()| if is_builtin { self.saves.wait_copied() } else { Ok(()) });
        self.agree(started)?;
        self.clock.enter(Phase::Supervision);
        Ok(None)
    }

    fn try_saving(&mut self, trainee: &mut dyn Trainee) -> Result<(), Stop> {
        self.clock.enter(Phase::Start);
        let place = (self.job.unwrap_or(0), self.ranks.rank(), self.ranks.size());
        let started = self.saves.start_trial(&self.plan, &self.store, place, trainee);
        self.agree(started)?;
        self.clock.enter(Phase::Supervision);
        Ok(())
    }

    /// Waits until the saves that are under way are durable.
    fn settle(&mut self, trainee: &mut dyn Trainee, phase: Phase) -> Result<(), Stop> {
        self.excuse(phase);
        let settled = self.saves.checkpointer.wait();
        let acknowledged = self.acknowledge(trainee);
        self.agree(settled.and(acknowledged))
    }

    /// Goes on from an earlier checkpoint, without the batches around the alarm.
    fn go_back(&mut self, trainee: &mut dyn Trainee, alarm: &Alarm) -> Result<(), Stop> {
        let (Alarm { step, what, is_ruined }, care) = (alarm, self.plan.supervision.clone());
        let ruined = |why: String| {
            Stop::Together(Error::invalid(format!("step {step} {what}, and is not saved; {why}")))
        };
        if self.skips.len() >= care.max_rewinds as usize {
            let rewinds = self.plan.spell("max_rewinds");
            return Err(ruined(format!(
                "`shardmill blame` and `shardmill replay` tell bad data from a bad device; go on \
                 with a lower learning rate, or with a higher {rewinds} to skip such steps"
            )));
        }
        self.settle(trainee, Phase::Start)?;
        let history = self.saves.checkpointer.history();
        let saved = self.ranks.first(|| {
            let live = history.list()?.into_iter().filter(|it| it.status == Status::Live);
            Ok(Vec::from_iter(live.filter(|it| it.run == MAIN).map(|it| it.step)))
        })?;
        let Some((to, skip)) = way_back(&saved, *step, care.skip_around, self.last_step) else {
            if *is_ruined {
                return Err(ruined("no checkpoint lies before it".into()));
            }
            self.warn(&format!("step {step} {what}, but no checkpoint lies before it"));
            return Ok(());
        };
        let (first, last) = skip;
        self.warn(&format!(
            "step {step} {what}; going back to step {to}, to skip {first} to {last}"
        ));
        self.skips.push(skip);
        let options = LoadOptions { step: Some(to), rewind: true, ..LoadOptions::default() };
        let base = self.load(trainee, &options, true)?;
        if let Some((ledger, base)) = self.ledger.as_ref().zip(base) {
            let position = with_loader(trainee, |loader| Ok(json!(loader.state())));
            ledger.note(Happened::Rewound { base, skip, position: position.map_err(Stop::Alone)? });
            ledger.update(|segment| {
                let standing = &mut segment.standing;
                (standing.step, standing.durable_step) = (to, Some(to));
                standing.skips.push(skip);
                segment.sources.clone_from(&self.progress.sources);
            });
            ledger.flush();
        }
        Ok(())
    }

    /// Ends the job with its last save durable. It has `stopped` if the run has more steps.
    fn finish(&mut self, trainee: &mut dyn Trainee, stopped: Option<String>) -> Result<(), Stop> {
        self.excuse(Phase::Save);
        let closed = self.saves.close();
        let acknowledged = self.acknowledge(trainee).and_then(|()| self.gauge(trainee));
        self.agree(closed.and(acknowledged))?;
        self.clock.enter(Phase::Supervision);
        if let Some(replay) = &mut self.replay {
            let verdict = self.ranks.first(|| replay.conclude(stopped.as_deref()))?;
            replay.verdict = Some(verdict);
        }
        let totals = &mut self.totals;
        totals.save_blocked_seconds += self.clock.so_far().seconds(Phase::Save);
        (totals.step, totals.seconds) = (self.step, self.clock.age() - self.ready);
        totals.stopped.clone_from(&stopped);
        self.end(
            if stopped.is_some() { State::Stopped } else { State::Finished },
            stopped,
            <_>::default(),
        );
        // A launcher may end rank 0 as soon as another has left, so none does before the record.
        let observed = trainee.observe(Event::Finished(&self.totals));
        self.agree(observed)
    }

    /// On rank 0 alone, since all ranks know it.
    pub(super) fn warn(&self, message: &str) {
        if self.ranks.rank() == 0 {
            log::warn!("{message}");
        }
    }
}
