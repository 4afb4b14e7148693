//! The start of a job: it resumes, says what has changed, and takes its place in the ledger.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Map, Value, json};
use shardmill_ckpt::{Group, LoadOptions, Reference};
use shardmill_loader::{Loader, LoaderOptions};
use shardmill_store::{Error, ErrorKind, Result, block_on};

use super::{
    Plan, Run, Trainee, Witness,
    cadence::Cadence,
    clock::Clock,
    orders::Orders,
    progress::Progress,
    replay::Replaying,
    saves::{SETTINGS, Saves, checkpoints_of},
    watchdog::Watchdog,
    with_loader,
};
use crate::{
    ledger::{self, Base, Job, Latest, Seat, Standing, State, Writer, now, this_process},
    options::require,
    peak::peak_flops,
    ranks::{Ranks, Stop},
};

impl Run {
    /// Loads the run's latest checkpoint, if it has one.
    pub fn start(
        plan: Plan,
        group: Box<dyn Group>,
        witness: Option<Arc<dyn Witness>>,
        trainee: &mut dyn Trainee,
    ) -> Result<Self, Stop> {
        let clock = Clock::new(Duration::from_secs_f64(plan.age));
        let ranks = Ranks::new(group, 1);
        let timeout = plan.checkpoints.storage_timeout;
        let open = || {
            check(&plan)?;
            let store = shardmill_store::open_with_timeout(&plan.run_dir, timeout)?;
            Ok((store, Saves::open(&plan, ranks.group())?))
        };
        let (store, saves) = ranks.agree(open())?;
        let seats = take_seats(&plan, &ranks, trainee)?;
        let latest = ranks.first(|| Latest::read(&*store))?;
        let peak = plan.supervision.peak_flops.or(peak_flops(&plan.device));
        let flops = plan.supervision.flops_per_token.or(plan.flops_per_token);
        let mut run = Self {
            cadence: Cadence::new(&plan, ranks.size(), &latest.standing, 0.0),
            seconds_a_token: flops.zip(peak).map(|(work, peak)| work / peak / ranks.size() as f64),
            skips: latest.standing.skips.clone(),
            plan,
            ranks,
            seats,
            store,
            clock,
            saves,
            progress: <_>::default(),
            stragglers: <_>::default(),
            job: None,
            ledger: None,
            orders: None,
            watchdog: None,
            replay: None,
            last_step: None,
            step: 0,
            open: None,
            entries: Vec::new(),
            round_steps: 0,
            is_due: false,
            is_spiking: false,
            exchange: Duration::ZERO,
            trouble: None,
            gauged: (Instant::now(), <_>::default()),
            forecast_interval: None,
            totals: <_>::default(),
            ready: 0.0,
            state: State::Running,
            earlier_settings: Map::new(),
        };
        if let Some(replay) = run.plan.replay {
            Replaying::begin(&mut run, replay, trainee)?;
        } else {
            let base = run.resume(&latest.standing, trainee)?;
            let job = Job { flops_per_token: flops, peak_flops: peak, base, ..Job::default() };
            run.enrol(job, latest, witness, trainee)?;
        }
        run.ready = run.clock.age();
        run.cadence.saving(run.ready);
        Ok(run)
    }

    fn resume(&mut self, earlier: &Standing, trainee: &mut dyn Trainee) -> Result<Base, Stop> {
        if let Some(base) = self.load(trainee, &LoadOptions::default(), true)? {
            return Ok(base);
        }
        if let Some(step) = earlier.durable_step {
            let (lost, ledger) =
                (checkpoints_of(&self.plan.run_dir), self.store.url(ledger::FOLDER));
            let mirror = self.plan.spell(if self.plan.builtin { "mirror" } else { "mirrors" });
            let message = format!(
                "{lost} holds no checkpoint, though this run has saved step {step}; restore it, or \
                 name a copy of the run as {mirror}; to start afresh, delete {ledger}"
            );
            return Err(Stop::Together(Error::new(ErrorKind::NotFound, message)));
        }
        self.initialize(trainee)
    }

    /// Makes the state that a run begins with.
    pub(super) fn initialize(&mut self, trainee: &mut dyn Trainee) -> Result<Base, Stop> {
        let care = &self.plan.supervision;
        let Some(given) = care.init_from.as_ref().or(care.init_weights.as_ref()) else {
            return self.position(trainee).map(|()| Base::default());
        };
        let reference = self.ranks.first(|| checkpoint_named(given))?;
        let mut options =
            LoadOptions { init_from: Some(reference.clone()), ..LoadOptions::default() };
        if care.init_weights.is_some() {
            (options.prefix, options.cast) = (self.plan.weights.clone(), true);
        }
        let base = self.load(trainee, &options, false)?.unwrap_or_default();
        // This run's data may be another, with another usual loss.
        self.progress.losses = <_>::default();
        Ok(Base { from: Some(reference), ..base })
    }

    /// Loads a checkpoint, of the run's `own` or of another, and goes on from it.
    pub(super) fn load(
        &mut self,
        trainee: &mut dyn Trainee,
        options: &LoadOptions,
        own: bool,
    ) -> Result<Option<Base>, Stop> {
        let loaded = trainee.load(&mut self.saves.checkpointer, options);
        let Some(checkpoint) = self.agree(loaded)? else { return Ok(None) };
        let description = checkpoint.description();
        if options.prefix.is_empty() {
            (self.progress, self.is_spiking) = (Progress::of(description), false);
            let settings = description.metadata.get(SETTINGS).and_then(Value::as_object);
            self.earlier_settings = settings.cloned().unwrap_or_default();
        }
        self.position(trainee)?;
        if own {
            self.saves.loaded(description.step);
        }
        let (id, time) =
            (own.then(|| description.id.clone()), description.time.saturating_mul(1000));
        Ok(Some(Base { step: self.step, id, from: None, time, tokens: self.progress.tokens }))
    }

    /// Takes the run's place from its loader, which learns of the skips that lie ahead.
    fn position(&mut self, trainee: &mut dyn Trainee) -> Result<(), Stop> {
        let skips = &self.skips;
        let found = with_loader(trainee, |loader| {
            for &(first, last) in skips {
                if last > loader.step() {
                    loader.skip_steps(first.max(loader.step() + 1), last)?;
                }
            }
            Ok((loader.step(), loader.last_step()))
        });
        let (step, last) = self.agree(found)?;
        (self.step, self.last_step) = (step, self.plan.steps.into_iter().chain(last).min());
        Ok(())
    }

    /// Enters the job into the ledger, and starts what watches over it.
    fn enrol(
        &mut self,
        job: Job,
        Latest { number, standing }: Latest,
        witness: Option<Arc<dyn Witness>>,
        trainee: &mut dyn Trainee,
    ) -> Result<(), Stop> {
        if self.upcoming(trainee)?.is_none() && (number == 0 || standing.state == State::Finished) {
            return Ok(());
        }
        let changes = changes(&self.earlier_settings, &self.plan);
        if !changes.is_empty() {
            self.warn(&format!("the run goes on with other settings: {}", changes.join("; ")));
        }
        let (time, step, durable_step) = (now(), self.step, self.saves.durable);
        let standing =
            Standing { time, step, durable_step, state: State::Running, reason: None, ..standing };
        let job = Job {
            began: time.saturating_sub((self.clock.age() * 1e3) as u64),
            ranks: self.seats.clone(),
            process: this_process(),
            device: self.plan.device.clone(),
            builtin: self.plan.builtin,
            settings: self.plan.settings.clone(),
            last_step: self.last_step,
            changes,
            standing,
            ..job
        };
        let number = self.ranks.first(|| {
            let (loader, position) = with_loader(trainee, |loader| Ok(describe(loader)))?;
            let ledger = Writer::begin(&self.store, number + 1, &Job { loader, position, ..job })?;
            ledger.update(|segment| segment.sources.clone_from(&self.progress.sources));
            // In this order, a job that claims after a newer one still learns of it.
            self.saves.checkpointer.claim()?;
            self.orders = Some(Orders::watch(&self.store, ledger.number())?);
            Ok(self.ledger.insert(ledger).number())
        })?;
        self.job = Some(number);
        self.forecast();
        self.saves.checkpointer.reserve(self.plan.bytes / self.ranks.size() as u64);
        let watchdog = Watchdog {
            store: Arc::clone(&self.store),
            job: number,
            rank: self.ranks.rank(),
            hosts: self.seats.iter().map(|seat| seat.host.clone()).collect(),
            pulse: Arc::clone(&self.clock.pulse),
            witness,
            timeout: self.plan.supervision.hang_timeout,
        };
        self.watchdog = Some(watchdog.start().map_err(Stop::Alone)?);
        Ok(())
    }
}

fn check(plan: &Plan) -> Result<()> {
    require(!plan.run_dir.is_empty(), || "the run's location is empty".into())?;
    for (name, count) in [("steps", plan.steps), ("save_every", plan.save_every)] {
        require(count != Some(0), || format!("{} must be at least 1", plan.spell(name)))?;
    }
    require(plan.supervision.init_weights.is_none() || !plan.weights.is_empty(), || {
        "init_weights needs a module among the entries of the state".into()
    })?;
    plan.supervision.check(|key| plan.spell(key))
}

/// Ranks that would decide otherwise would hang, so they are compared too.
fn take_seats(plan: &Plan, ranks: &Ranks, trainee: &mut dyn Trainee) -> Result<Vec<Seat>, Stop> {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or("?".into());
    let care = &plan.supervision;
    let rules = (plan.steps, plan.save_every, care.max_rewinds, care.skip_around, care.spike_rise);
    let seat = with_loader(trainee, |loader| {
        let &LoaderOptions { rank, world_size, context_rank, context_size, .. } = loader.options();
        let (rows, columns) = ((rank, world_size), (context_rank, context_size));
        Ok((Seat { host: host.trim().into(), rows, columns }, rules))
    });
    let all = ranks.gather(seat)?;
    if let Some(rank) = all.iter().position(|(_, theirs)| *theirs != all[0].1) {
        return Err(Stop::Together(Error::invalid(format!(
            "ranks 0 and {rank} differ in their steps, saves or rewinds; give all the same"
        ))));
    }
    Ok(all.into_iter().map(|(seat, _)| seat).collect())
}

/// The loader's options, as they hold in any working directory, and its state.
fn describe(loader: &Loader) -> (Value, Value) {
    let mut options = loader.options().clone();
    options.sources.iter_mut().for_each(|source| source.location = absolute(&source.location));
    (json!(options), json!(loader.state()))
}

fn absolute(location: &str) -> String {
    let path = std::path::absolute(location).ok().filter(|_| !location.contains("://"));
    path.map_or(location.into(), |path| path.to_string_lossy().into())
}

/// A lasting reference to a checkpoint, for a run's folder or a store, with or without a step.
fn checkpoint_named(given: &str) -> Result<String> {
    let mut named: Reference = given.parse()?;
    let (_, folders) = block_on(shardmill_store::open(&named.store)?.children(""))?;
    if folders.iter().any(|folder| folder == "checkpoints") {
        named.store = checkpoints_of(&named.store);
    }
    let step = named.open()?.description().step;
    Ok(format!("{}@{}:{step}", absolute(&named.store), named.run()))
}

/// The settings that are not what they were. An earlier release may not have had them all.
fn changes(earlier: &Map<String, Value>, plan: &Plan) -> Vec<String> {
    let incidental = BTreeSet::from(["run_dir", "init_from", "init_weights", "packing"]);
    let change = |(key, now): (&String, &Value)| {
        let then = earlier.get(key).filter(|then| *then != now && !incidental.contains(&**key))?;
        let [then, now] =
            [then, now].map(|it| if it.is_null() { "unset".into() } else { it.to_string() });
        Some(format!("{} was {then} and is {now}", plan.spell(key)))
    };
    plan.settings.iter().filter_map(change).collect()
}
