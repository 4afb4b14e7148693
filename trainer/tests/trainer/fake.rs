//! A unigram model that ranks train as threads, and a record of what they were told.

use std::{cell::Cell, collections::VecDeque, path::PathBuf, sync::Arc, thread, time::Duration};

use shardmill_ckpt::{Contents, Dtype, Group, History, Layout, Source, State, Target, Wanted};
use shardmill_loader::{Batch, Loader};
use shardmill_store::{Error, Result, as_flag};
use shardmill_testkit::{Threads, write_dataset};
use shardmill_trainer::{
    Architecture, Backend, BatchSize, Computed, Event, Model, Options, Start, StateToLoad,
    StateToSave, Step, StepQueue, StepReport, Totals, Vocabulary, train,
};
use tempfile::TempDir;

pub const VOCAB: u32 = 50;

/// A folder with a dataset in it, and the options for a short run there.
pub struct Bench {
    pub folder: TempDir,
    pub options: Options,
}

impl Bench {
    pub fn new() -> Self {
        let mut bench = Self { folder: tempfile::tempdir().unwrap(), options: Options::default() };
        bench.options = Options::new(&bench.dataset("data", 1), "fake", &bench.place("run"), 12);
        (bench.options.loader.seq_len, bench.options.loader.global_batch_size) = (16, 4.into());
        (bench.options.save_every, bench.options.optimizer.lr) = (5, Some(0.5));
        bench
    }

    pub fn place(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().into()
    }

    /// Documents of many lengths, made of the five ids from `first`.
    pub fn dataset(&self, name: &str, first: u32) -> String {
        let document = |n: u32| (0..2 + n * 7 % 23).map(|at| first + (n + at * at) % 5).collect();
        let documents: Vec<Vec<u32>> = (0..200).map(document).collect();
        let store = shardmill_store::open(&self.place(name)).unwrap();
        write_dataset(&store, VOCAB, &documents, <_>::default());
        self.place(name)
    }

    pub fn history(&self) -> History {
        let location = format!("{}/checkpoints", self.options.run_dir);
        History::new(shardmill_store::open(&location).unwrap())
    }

    pub fn saved_steps(&self) -> Vec<u64> {
        self.history().list().unwrap().iter().map(|summary| summary.step).collect()
    }

    pub fn pack_of(&self, step: u64) -> PathBuf {
        let checkpoint = self.history().open("main", Some(step)).unwrap();
        [&self.options.run_dir, "checkpoints", &checkpoint.description().packs[0].path]
            .iter()
            .collect()
    }

    pub fn run(&self) -> Record {
        self.run_on(1, Quirks::default()).remove(0)
    }

    pub fn run_on(&self, ranks: usize, quirks: Quirks) -> Vec<Record> {
        thread::scope(|scope| {
            let start = |group| scope.spawn(|| run_rank(&self.options, group, &quirks));
            let threads: Vec<_> = Threads::group(ranks).into_iter().map(start).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }
}

/// What one rank saw.
#[derive(Default)]
pub struct Record {
    pub start: Option<Start>,
    pub steps: Vec<StepReport>,
    pub saved: Vec<u64>,
    pub totals: Option<Totals>,
    pub told: Option<Error>,
    pub error: Option<Error>,
    /// The seed and the inputs of each step.
    pub given: Vec<(u64, Vec<i64>)>,
    /// The steps after which the loop has waited for a device that lags.
    pub waited: Vec<usize>,
}

impl Record {
    pub fn losses(&self) -> Vec<f64> {
        self.steps.iter().map(|step| step.loss).collect()
    }

    /// Its error, as the command prints it.
    pub fn message(&self) -> String {
        self.error.as_ref().unwrap().spelled(|option| Some(as_flag(option)))
    }
}

/// How the back end departs from the usual. Steps count from the start of the job.
#[derive(Default)]
pub struct Quirks {
    pub architecture: Architecture,
    pub config: Option<String>,
    pub crashes_at: Option<usize>,
    pub diverges_at: Option<usize>,
    pub rank_that_cannot_save: Option<usize>,
    pub gathering_takes: Duration,
    pub options_of_rank_one: Option<Options>,
    /// By how many steps each rank's device runs behind its host.
    pub lags: Vec<usize>,
}

fn run_rank(options: &Options, group: Threads, quirks: &Quirks) -> Record {
    let options =
        quirks.options_of_rank_one.as_ref().filter(|_| group.rank() == 1).unwrap_or(options);
    let group = Arc::new(group);
    let device = Device::default();
    let mut fake = Fake { group, quirks, logits: Vec::new(), given: Vec::new(), device };
    let mut record = Record::default();
    let outcome = train(options, &mut fake, |event| {
        match event {
            Event::Started(start) => record.start = Some(start.clone()),
            Event::Stepped(step) => record.steps.push(step.clone()),
            Event::Saved(saved) => {
                let store = shardmill_store::open(&format!("{}/checkpoints", options.run_dir))?;
                if options.checkpoints.keep_last.is_none() {
                    assert_eq!(History::new(store).open("main", Some(saved.step))?.verify()?, []);
                }
                record.saved.push(saved.step);
            }
            Event::Finished(totals) => record.totals = Some(totals.clone()),
            Event::Failed(error) => record.told = Some(error.clone()),
        }
        Ok(())
    });
    Record { error: outcome.err(), given: fake.given, waited: fake.device.waited, ..record }
}

struct Fake<'a> {
    group: Arc<Threads>,
    quirks: &'a Quirks,
    logits: Vec<f64>,
    given: Vec<(u64, Vec<i64>)>,
    device: Device,
}

#[derive(Default)]
struct Device {
    batch: Option<Batch>,
    queued: VecDeque<Computed>,
    waited: Vec<usize>,
}

fn layout(logits: &[f64]) -> Layout {
    Layout::whole("model/logits", Dtype::new("float64", 8), &[logits.len() as u64])
}

impl Backend for Fake<'_> {
    fn group(&self) -> Result<Box<dyn Group>> {
        Ok(Box::new(self.group.clone()))
    }

    fn describe(&mut self, _: &Options) -> Result<Architecture> {
        Ok(self.quirks.architecture.clone())
    }

    fn build(&mut self, vocabulary: &Vocabulary) -> Result<Model> {
        let parameters = self.quirks.architecture.vocab_size.unwrap_or(vocabulary.size);
        self.logits = vec![0.0; parameters as usize];
        let config = self.quirks.config.as_deref().unwrap_or("{}").into();
        Ok(Model { parameters, device: "a thread".into(), gpu: None, config })
    }

    fn distribute(&mut self) -> Result<()> {
        Ok(())
    }

    fn state_to_load(&mut self) -> Result<Box<dyn StateToLoad + '_>> {
        let layout = layout(&self.logits);
        let memory = bytemuck::cast_slice_mut::<f64, u8>(&mut self.logits).into();
        Ok(Box::new(Open(Target { layout, memory }, Cell::new(false))))
    }

    fn step(&mut self, batch: Batch, step: &Step) -> Result<Computed> {
        self.given.push((step.seed, batch.input_ids.to_vec()));
        if self.quirks.crashes_at == Some(self.given.len()) {
            return Err(Error::invalid("the device is on fire"));
        }
        let whole: f64 = self.logits.iter().map(|logit| logit.exp()).sum();
        let gradient = |logit: &f64| logit.exp() / whole * batch.loss_tokens as f64;
        let mut own: Vec<f64> = self.logits.iter().map(gradient).collect();
        let mut loss = 0.0;
        for target in batch.targets.iter().filter_map(|&id| usize::try_from(id).ok()) {
            loss += whole.ln() - self.logits[target];
            own[target] -= 1.0;
        }
        let mut mean = vec![0.0; own.len()];
        for theirs in self.group.all_gather(bytemuck::cast_slice(&own).to_vec())? {
            for (mean, bytes) in mean.iter_mut().zip(theirs.as_chunks().0) {
                *mean += f64::from_ne_bytes(*bytes) * step.loss_scale / self.group.size() as f64;
            }
        }
        self.logits.iter_mut().zip(&mean).for_each(|(logit, mean)| *logit -= 10.0 * step.lr * mean);
        if self.quirks.diverges_at == Some(self.given.len()) {
            loss = f64::NAN;
        }
        Ok(Computed {
            loss,
            grad_norm: mean.iter().map(|mean| mean * mean).sum::<f64>().sqrt(),
            ..Computed::default()
        })
    }

    fn queue(&mut self) -> Option<&mut dyn StepQueue> {
        if self.quirks.lags.is_empty() { None } else { Some(self) }
    }

    fn state_to_save(&mut self) -> Result<Box<dyn StateToSave + '_>> {
        thread::sleep(self.quirks.gathering_takes);
        if self.quirks.rank_that_cannot_save == Some(self.group.rank()) {
            return Err(Error::invalid("the tensors are gone"));
        }
        Ok(Box::new(Logits(&self.logits)))
    }
}

impl StepQueue for Fake<'_> {
    fn take(&mut self, loader: &mut Loader) -> Option<Result<BatchSize>> {
        loader.next().map(|batch| Ok(BatchSize::from(&*self.device.batch.insert(batch?))))
    }

    fn launch(&mut self, step: &Step) -> Result<f64> {
        let batch = self.device.batch.take().unwrap();
        let computed = self.step(batch, step)?;
        self.device.queued.push_back(computed);
        Ok(0.0)
    }

    fn finished(&mut self, wait: bool) -> Result<Vec<Computed>> {
        let Device { queued, waited, .. } = &mut self.device;
        waited.extend(wait.then_some(self.given.len()));
        let lag = if wait { 0 } else { self.quirks.lags[self.group.rank()] };
        Ok(queued.drain(..queued.len().saturating_sub(lag)).collect())
    }
}

struct Logits<'a>(&'a [f64]);

impl StateToSave for Logits<'_> {
    fn state(&self) -> State<'_> {
        let tensors = vec![Source::new(layout(self.0), bytemuck::cast_slice(self.0))];
        State { tensors, ..State::default() }
    }
}

/// The memory to fill, and whether a load has asked for it.
struct Open<'a>(Target<'a>, Cell<bool>);

impl StateToLoad for Open<'_> {
    fn wanted(&self, _: &Arc<Contents>) -> Result<Wanted<'_>> {
        self.1.set(true);
        Ok(Wanted { tensors: vec![self.0.clone()], ..Wanted::default() })
    }

    fn finish(&self) -> Result<()> {
        assert!(self.1.get(), "nothing was loaded");
        Ok(())
    }
}
