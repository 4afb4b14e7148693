//! The start of a job: it finds the state to go on from, and enters the ledger.

use std::sync::{Arc, atomic::Ordering::Relaxed, mpsc};

use futures::{FutureExt, TryFutureExt, future::join};
use serde_json::{Map, Value, json};
use shardmill_ckpt::{GroupError, LoadOptions, Reference};
use shardmill_store::{Error, ErrorKind, Location, Result, block_on, spawn};

use super::{
    control::{ControlFiles, Seen},
    cores,
    executor::{Executor, Loaded},
    options::{Plan, Replay},
    replay::Replayer,
    saves::Saves,
    state::TrainingState,
    stuck,
    watchdog::{StackProvider, Watchdog},
};
use crate::ledger::{
    FOLDER, Job, PreviousJob, RunState, Standing, Writer, checkpoints_of, now, this_process,
};

/// Settings whose change is not worth a warning.
const INCIDENTAL: [&str; 4] = ["run_dir", "init_from", "init_weights", "packing"];

/// What a job has for as long as it is running and in the ledger.
pub(super) struct Registration {
    pub number: u64,
    /// Only rank 0 watches them.
    pub control_files: Option<ControlFiles>,
    /// The watchdog's threads end when these are dropped.
    pub _watchdog: [mpsc::Sender<()>; 2],
}

/// What a job has found at its start.
pub(super) struct Resumed {
    pub loaded: Loaded,
    pub previous: PreviousJob,
    /// Only rank 0 has looked for the control files.
    seen: Seen,
}

/// Loads the run's newest state, or else begins the run. Meanwhile rank 0 reads the run's folder.
pub(super) fn resume(job: &mut Executor<impl TrainingState>) -> Result<Resumed, GroupError> {
    let store = Arc::clone(&job.store);
    let read = async move {
        let seen = Seen::default();
        let previous = join(PreviousJob::read(&store), seen.look_for_files(&*store)).await.0;
        Ok::<_, Error>((previous?, seen))
    };
    let reading = (job.group.rank() == 0).then(|| spawn(read));
    let loaded = job.load(&LoadOptions::default())?;
    let mut seen = Seen::default();
    let previous = job.group.broadcast("previous job", || {
        let Some(reading) = reading else { return Ok(PreviousJob::default()) };
        let previous;
        (previous, seen) = block_on(reading.map_err(|it| Error::invalid(it.to_string())))??;
        Ok(previous.with_tail(loaded.as_ref().and_then(|it| it.tails.last())))
    })?;
    let loaded = match loaded {
        Some(loaded) => job.follow_loader(&previous.standing.skips).map(|()| loaded)?,
        None => begin(job, &previous.standing)?,
    };
    Ok(Resumed { loaded, previous, seen })
}

/// Begins a run that has no checkpoint, unless it has had one `earlier`.
fn begin(job: &mut Executor<impl TrainingState>, earlier: &Standing) -> Result<Loaded, GroupError> {
    let Some(step) = earlier.durable_step else { return initialize(job, &earlier.skips) };
    let message = format!(
        "{} holds no checkpoint, though this run has saved step {step}; restore it, or delete {} \
         to start over",
        checkpoints_of(&job.plan.run_dir),
        job.store.url(FOLDER)
    );
    let error = Error::new(ErrorKind::NotFound, message);
    Err(GroupError::Together(error.with_hint("a copy of the run can serve as {mirrors}")))
}

/// Makes the job a replay, and loads the state that it begins with. Only rank 0 gets a replayer.
pub(super) fn replay(
    job: &mut Executor<impl TrainingState>,
    asked: Replay,
) -> Result<Option<Replayer>, GroupError> {
    let mut replayer = None;
    let start = job.group.broadcast("replay", || {
        let (own, start) = Replayer::read(asked, &job.plan.run_dir, &job.history())?;
        replayer = Some(own);
        Ok(start)
    })?;
    job.plan.steps = Some(asked.step);
    if start.checkpoint.is_some() {
        job.load(&LoadOptions { step: start.checkpoint, ..LoadOptions::default() })?;
        return job.follow_loader(&start.skips).map(|()| replayer);
    }
    // A branch takes `init_from` only while it has no checkpoint, and this one never has.
    job.plan.checkpoints.run = "replay".into();
    job.saves = job.group.agree("open", Saves::open(&job.plan, &job.group))?;
    // The other run may have trained on since.
    let options = &mut job.plan.supervision;
    let given = options.init_from.as_mut().or(options.init_weights.as_mut());
    if let Some((given, base)) = given.zip(start.base) {
        *given = base;
    }
    initialize(job, &start.skips)?;
    Ok(replayer)
}

/// Makes the state that a run begins with.
fn initialize(
    job: &mut Executor<impl TrainingState>,
    skips: &[(u64, u64)],
) -> Result<Loaded, GroupError> {
    let supervision = &job.plan.supervision;
    let Some(given) = supervision.init_from.as_ref().or(supervision.init_weights.as_ref()) else {
        return job.follow_loader(skips).map(|()| Loaded::default());
    };
    let reference = job.group.broadcast("init", || resolve_checkpoint(given))?;
    let mut options = LoadOptions { init_from: Some(reference), ..LoadOptions::default() };
    if supervision.init_weights.is_some() {
        options.prefix.clone_from(&job.plan.weights);
        options.cast = true;
    }
    let loaded = job.load(&options)?;
    job.follow_loader(skips).map(|()| loaded.unwrap_or_default())
}

/// A lasting reference to a checkpoint, for a run's folder or a store, with or without a step.
fn resolve_checkpoint(given: &str) -> Result<String> {
    let mut named: Reference = given.parse()?;
    let (_, folders) = block_on(shardmill_store::open(&named.store)?.children(""))?;
    if folders.iter().any(|folder| folder == "checkpoints") {
        named.store = checkpoints_of(&named.store);
    }
    let step = named.open()?.description().step;
    Ok(format!("{}@{}:{step}", Location::parse(&named.store).absolute(), named.run()))
}

/// Enters the job into the ledger and starts its watchdog, unless it has nothing to record.
pub(super) fn register(
    job: &mut Executor<impl TrainingState>,
    Resumed { loaded, previous: PreviousJob { number, standing }, seen }: Resumed,
    stacks: Option<Arc<dyn StackProvider>>,
) -> Result<Option<Registration>, GroupError> {
    if job.upcoming()?.is_none() && (number == 0 || standing.state == RunState::Finished) {
        return Ok(None);
    }
    // A snapshot's upload checks the store and claims the run, so training waits for no write.
    let is_recovery = loaded.base.origin.is_some_and(|origin| origin.is_snapshot);
    let share = job.plan.bytes / job.group.size() as u64;
    if !is_recovery {
        // The memory gets ready while the store is waited for.
        job.saves.checkpointer.reserve_on(job.plan.gpu, share);
        let safe = job.saves.checkpointer.check_store();
        job.agree("safe store", safe)?;
    }
    if let Some(shortage) = cores::shortage(&*job.group).map_err(GroupError::Alone)? {
        job.warn(shortage);
    }
    let changes = changed_settings(&loaded.settings, &job.plan);
    if !changes.is_empty() {
        job.warn(format!("the run goes on with other settings: {}", changes.join("; ")));
    }
    let record = Job {
        began: now().saturating_sub((job.clock.age() * 1e3) as u64),
        ranks: job.recorder.placements.clone(),
        process: this_process(),
        device: job.plan.device.clone(),
        builtin: job.plan.builtin,
        settings: job.plan.settings.clone(),
        changes,
        last_step: job.last_step,
        flops_per_token: job.recorder.flops_per_token,
        peak_flops: job.recorder.peak_flops,
        base: loaded.base,
        inherited: loaded.tails,
        standing: Standing {
            time: now(),
            step: job.step,
            durable_step: job.saves.durable,
            state: RunState::Running,
            reason: None,
            ..standing
        },
        ..Job::default()
    };
    let mut control_files = None;
    let number = job.group.broadcast("job number", || {
        let (loader, position) = job.state.with_loader(|loader| {
            // The sources must be found from any working directory.
            let mut options = loader.options().clone();
            for source in &mut options.sources {
                source.location = Location::parse(&source.location).absolute();
            }
            Ok((json!(options), json!(loader.state())))
        })?;
        let record = Job { loader, position, ..record };
        let begin = if is_recovery { Writer::begin_behind } else { Writer::begin };
        let begin = || begin(&job.store, number + 1, &record);
        let ledger = match begin() {
            // The claim clears what dead jobs have filled the disk with.
            Err(error) if error.kind() == ErrorKind::Refused => {
                job.saves.checkpointer.claim().map_err(|_| error)?;
                begin()
            }
            ledger => ledger,
        }?;
        ledger.update(|segment| segment.sources.clone_from(&job.recorder.tokens.sources));
        if !is_recovery {
            // In this order, a job that claims after a newer one still learns of it.
            job.saves.checkpointer.claim()?;
            block_on(seen.look_for_a_successor(&*job.store, ledger.number()).map(Ok))?;
        }
        control_files = Some(ControlFiles::watch(&job.store, ledger.number(), seen));
        Ok(job.recorder.ledger.insert(ledger).number().load(Relaxed))
    })?;
    if is_recovery {
        job.saves.checkpointer.check_store_later().map_err(GroupError::Alone)?;
        job.saves.checkpointer.reserve_on(job.plan.gpu, share);
    }
    let watchdog = Arc::new(Watchdog {
        store: Arc::clone(&job.store),
        job: number,
        rank: job.group.rank(),
        hosts: job.recorder.placements.iter().map(|it| it.host.clone()).collect(),
        heartbeat: Arc::clone(&job.clock.heartbeat),
        stacks,
        timeout: job.plan.supervision.hang_timeout,
        collective_timeout: job.group.timeout(),
        saves: job.saves.checkpointer.monitor(),
    });
    let start = |watch| watchdog.start(watch).map_err(GroupError::Alone);
    let _watchdog = [start(Watchdog::watch_for_hangs)?, start(stuck::watch)?];
    Ok(Some(Registration { number, control_files, _watchdog }))
}

/// The settings that are not what they were. An earlier release may not have had them all.
fn changed_settings(earlier: &Map<String, Value>, plan: &Plan) -> Vec<String> {
    let change = |(key, now): (&String, &Value)| {
        let then = earlier.get(key).filter(|then| *then != now && !INCIDENTAL.contains(&&**key))?;
        let [then, now] =
            [then, now].map(|it| if it.is_null() { "unset".into() } else { it.to_string() });
        Some(format!("{} was {then} and is {now}", plan.spell(key)))
    };
    plan.settings.iter().filter_map(change).collect()
}
