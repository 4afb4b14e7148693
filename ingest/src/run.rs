//! The plan of one ingest, run step by step: in this process, or on a cluster.

use std::sync::Arc;

use shardmill_shards::{Dataset, Draft, Layout, Shard};
use shardmill_store::{Hash, Result, unique_id};

use crate::{
    Cluster, Step, Summary, account, array,
    cluster::{self, Order},
    finish,
    input::Part,
    pipeline::{self, Later},
    plan,
    request::Request,
    tasks::{
        Context, Receipt, Site, Stage, Task, appended, give_back_memory, hash_of, reader,
        stages::Course,
        tokenize::{self, Report},
    },
    tokenizer::Tokenizer,
};

/// The size of the later tasks, where the input is not divided.
const STREAM_TASK_BYTES: u64 = 1 << 30;

pub(crate) struct Plan {
    pub site: Site,
    pub tokenizer: Arc<Tokenizer>,
    /// The parts that each task tokenizes.
    pub tasks: Vec<Vec<Part>>,
    pub names: Vec<Hash>,
    earlier: Vec<Shard>,
}

impl Plan {
    pub(crate) fn new(request: &Request) -> Result<Self> {
        let (&Request { options, ref store, ref files, .. }, version) =
            (request, request.version());
        Draft::check_next(store, version)?;
        let mut reader = reader(options)?;
        let (tokenizer, options) = request.load_tokenizer()?;
        let task_bytes = options.task_bytes.map_or_else(|| plan::task_bytes(files), u64::from);
        let task_bytes = (!request.is_stream()).then_some(task_bytes);
        let tasks = plan::cut(&mut reader, files, task_bytes)?;

        // Other inputs, or skipping bad records, change nothing in a task that has none.
        let mut settings = account::settings(&options);
        (settings["inputs"], settings["on_error"]) = Default::default();
        let (tokenizer_files, base) = (request.tokenizer.hash(), request.base.as_ref());
        let once = request.is_stream().then(unique_id);
        let base = base.map(Dataset::manifest);
        // Work that another release or engine has left unfinished is done again.
        let made_by = (env!("CARGO_PKG_VERSION"), &tokenizer.info.engine);
        let context = Context {
            options,
            settings: hash_of(&(settings, tokenizer_files, made_by, once)),
            tokenizer_files,
            tokenizer: tokenizer.info.clone(),
            version,
            frame_tokens: base.map_or(Layout::default().frame_tokens, |base| base.frame_tokens),
            task_bytes,
            earlier: base.map_or(0, |base| base.documents),
        };
        let site = Site { context: Arc::new(context), store: Arc::clone(store) };
        let names = tasks.iter().map(|task| tokenize::name(&site, task)).collect();
        let earlier = base.map(|base| base.shards.clone()).unwrap_or_default();
        Ok(Self { site, tokenizer: Arc::new(tokenizer), tasks, names, earlier })
    }

    /// Runs every task that is not done, and commits.
    pub(crate) fn complete(
        mut self,
        request: &Request,
        mut cluster: Option<&mut (dyn Cluster + '_)>,
        report: Report,
    ) -> Result<Summary> {
        let mut receipts = match cluster.as_deref_mut() {
            _ if request.options.finish => array::receipts(&self, report)?,
            Some(cluster) => cluster::tokenize(cluster, &self.site, &mut self.tasks, report)?,
            None => {
                tokenize::number_if_few(request.options, &mut self.tasks, report)?;
                let tasks = plan::hand_out(&mut self.tasks);
                tokenize::complete(&self.site, &self.tokenizer, tasks, report)?
            }
        };
        self.renumber(&mut receipts, report)?;
        let made = finish::judge(request, &self, &receipts)?;
        if let Some((same, dataset)) = request
            .alike()
            .find(|same| same.input_hash == made.input_hash)
            .zip(request.base.as_ref())
            && request.is_stream()
        {
            self.site.discard(&self.names, &receipts);
            return Ok(same.summary(dataset, true));
        }
        appended::check(request, &self.site, &receipts)?;
        let (mut course, site) = (self.course(receipts), self.site.clone());
        // The tokenizer's tables make room for those of the later steps, and are slow to free.
        Later::start(move || {
            drop(self);
            give_back_memory();
        })?;
        while let Some((step, stage, tasks)) = course.next(&site.context) {
            let receipts = rework(&site, (step, stage), tasks, cluster.as_deref_mut(), report)?;
            course.done.push((step, receipts));
        }
        finish::commit(request, &site, made, &course)
    }

    pub(crate) fn course(&self, tokenized: Vec<Receipt>) -> Course {
        let task_bytes = self.site.context.task_bytes.unwrap_or(STREAM_TASK_BYTES);
        Course::new(&self.names, tokenized, self.earlier.clone(), task_bytes)
    }

    /// Runs again the ranges of lines whose numbers have moved, since a line before them was mended.
    fn renumber(&mut self, receipts: &mut [Receipt], report: Report) -> Result<()> {
        plan::number(&mut self.tasks, receipts.iter().map(|receipt| receipt.rows.clone()));
        let (mut tasks, mut stale) = (Vec::new(), Vec::new());
        for (task, receipt) in self.tasks.iter_mut().zip(receipts) {
            if plan::first_row(task).and_then(|row| *row) != receipt.rows.as_ref().map(|r| r.start)
            {
                tasks.push(task.clone());
                stale.push(receipt);
            }
        }
        if !tasks.is_empty() {
            let made = tokenize::complete(&self.site, &self.tokenizer, tasks, report)?;
            stale.into_iter().zip(made).for_each(|(stale, made)| *stale = made);
        }
        Ok(())
    }
}

/// Gives the receipts of `tasks`, and runs those that are not done.
pub(crate) fn rework(
    site: &Site,
    (step, stage): (Step, Stage),
    tasks: Vec<Task>,
    cluster: Option<&mut (dyn Cluster + '_)>,
    report: Report,
) -> Result<Vec<Receipt>> {
    let mut found = site.receipts(&tasks.iter().map(|task| task.name).collect::<Vec<_>>())?;
    let missing = tasks.into_iter().enumerate().filter(|(place, _)| found[*place].is_none());
    let (places, missing): (Vec<_>, Vec<_>) = missing.unzip();
    let mut ended = found.len() - missing.len();
    let all = found.len().max(1) as u64;
    let mut report = |ended: usize| report(step, Step::WHOLE * ended as u64 / all, 0);
    report(ended);
    let take = |at: usize, receipt| {
        (found[places[at]], ended) = (Some(receipt), ended + 1);
        report(ended);
    };
    let result = match cluster {
        Some(cluster) => {
            cluster::run(cluster, site, stage, missing.into_iter().map(Order::Rework), take)
        }
        None => {
            let (threads, site) = (pipeline::threads(&site.context.options), site.clone());
            pipeline::side_by_side(missing, threads, move |task| task.run(&site, &stage), take)
        }
    };
    result.map_err(|error| site.with_remedy(error))?;
    Ok(found.into_iter().flatten().collect())
}
