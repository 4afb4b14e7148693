//! Job arrays: each element runs its share of the tasks, and they meet only in the store.

use std::{fmt, ops::Range, str::FromStr, sync::Arc};

use serde::Serialize;
use shardmill_store::{Bytes, Error, ErrorKind, Result, block_on};

use super::{job::Job, steps};
use crate::{
    Step,
    summary::Report,
    tasks::{Receipt, hash_of, tokenize},
};

const RANGES_SHOWN: usize = 200;

/// Element `I/N` of a job array, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    index: u32,
    count: u32,
}

impl FromStr for Element {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split_once('/').and_then(|(i, n)| i.parse().ok().zip(n.parse().ok()));
        let element = numbers.map(|(index, count)| Self { index, count });
        let fault = || Error::invalid("give I/N, with I from 0 to N-1, as in 0/8");
        element.filter(|element| element.index < element.count).ok_or_else(fault)
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

impl Element {
    /// Consecutive, so that the lines of a file are counted once.
    fn share(self, tasks: usize) -> Range<usize> {
        let start = |index: u32| (index as usize * tasks).div_ceil(self.count as usize);
        start(self.index)..start(self.index + 1)
    }
}

/// What an element of a job array has done.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Share {
    /// Whether the dataset is committed already.
    pub already_done: bool,
    /// The step that it worked on, or `None` if no task was left.
    pub step: Option<Step>,
    /// Its tasks in that step.
    pub tasks: u64,
    /// Those of them that an earlier run had done.
    pub resumed_tasks: u64,
    /// The tasks of all elements in that step.
    pub all_tasks: u64,
}

impl Share {
    fn of(step: Step, receipts: &[Receipt], all_tasks: usize) -> Self {
        let resumed_tasks = receipts.iter().filter(|receipt| receipt.resumed).count() as u64;
        let tasks = receipts.len() as u64;
        let all_tasks = all_tasks as u64;
        Self { already_done: false, step: Some(step), tasks, resumed_tasks, all_tasks }
    }
}

/// Does the element's share of the first step that is not complete. It never waits for another
/// element, which the scheduler may not start until this one has ended.
pub(super) fn run(job: &Job, element: Element, report: Report) -> Result<Share> {
    let Job { workspace, tokenizer, tasks, .. } = job;
    let marker = format!("{}{}", marker(job), element.count);
    match block_on(workspace.store.create(&marker, Bytes::new())) {
        Err(error) if error.kind() != ErrorKind::Exists => return Err(error),
        _ => {}
    }
    if element.index == 0 && tasks.len() < element.count as usize {
        let (tasks, count) = (tasks.len(), element.count);
        log::warn!("{count} elements share {tasks} tasks; a smaller --task-bytes may give more");
    }
    let own = &tasks[element.share(tasks.len())];
    // Its own come first, so that in the first round no element reads the others' receipts.
    let mut all = None;
    if workspace.context.rewrites()
        && tokenize::checked(workspace, own, report)?.iter().all(Option::is_some)
    {
        all = tokenize::trusted(workspace, tasks)?.into_iter().collect();
    }
    let Some(all) = all else {
        let receipts = tokenize::complete(workspace, tokenizer, own.to_vec(), report)?;
        return Ok(Share::of(Step::Tokenizing, &receipts, tasks.len()));
    };
    let mut schedule = job.schedule(all);
    while let Some((step, mut input, tasks)) = schedule.next(&workspace.context) {
        let names: Vec<_> = tasks.iter().map(|task| task.name).collect();
        let Some(receipts) = workspace.receipts(&names)?.into_iter().collect() else {
            let own = tasks[element.share(tasks.len())].to_vec();
            input.tokenizer = Some(Arc::clone(tokenizer));
            let receipts = steps::run(workspace, step, input, own, None, report)?;
            return Ok(Share::of(step, &receipts, tasks.len()));
        };
        schedule.done.push((step, receipts));
    }
    Ok(Share::default())
}

/// With the size of an array after it, the name of a file that says that this array ran the plan.
fn marker(job: &Job) -> String {
    format!("{}/array-{}-of-", job.workspace.work_folder(), hash_of(&job.names))
}

/// The receipts of all tasks that tokenize, or an error that names the elements to run.
pub(super) fn receipts(job: &Job, report: Report) -> Result<Vec<Receipt>> {
    let workspace = &job.workspace;
    let found = tokenize::checked(&job.workspace, &job.tasks, report)?;
    let missing = found.iter().filter(|receipt| receipt.is_none()).count();
    if missing == 0 {
        return Ok(found.into_iter().flatten().collect());
    }
    let marker = marker(job);
    let mut files = block_on(workspace.store.list(&workspace.work_folder()))?;
    files.sort_by_key(|file| file.modified);
    let remedy = match files.iter().rev().find_map(|f| f.path.strip_prefix(&marker)?.parse().ok()) {
        Some(count) => {
            let lacks = |index: &u32| {
                let share = Element { index: *index, count }.share(found.len());
                found[share].iter().any(Option::is_none)
            };
            format!("run {{task}} I/{count} for I in {}", list((0..count).filter(lacks).collect()))
        }
        None => "no {task} has run with these very inputs and settings; run the array".into(),
    };
    let message =
        format!("{missing} of {} tasks are not done, or their files have changed", found.len());
    // A front end without job arrays leaves out the first hint.
    Err(Error::new(ErrorKind::NotFound, message)
        .with_hint(format!("{remedy}, and then {{finish}} again"))
        .with_hint("without {finish}, they are done here"))
}

/// Writes the numbers as Slurm's `--array` takes them: `1,4-6`.
fn list(numbers: Vec<u32>) -> String {
    let show = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let mut runs: Vec<_> = numbers.chunk_by(|a, b| a + 1 == *b).map(show).collect();
    if runs.len() > RANGES_SHOWN {
        runs.splice(RANGES_SHOWN.., ["...".into()]);
    }
    runs.join(",")
}
