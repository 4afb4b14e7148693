//! Tasks on an engine such as Ray, which sees them only as strings.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use shardmill_shards::Draft;
use shardmill_store::{Error, ErrorKind, Hash, Result, block_on};

use crate::{
    Step,
    input::Part,
    plan,
    summary::Report,
    tasks::{
        Context, CurationTask, Receipt, StepInput, Work, Workspace, remove_work_files, tokenize,
    },
    tokenizer::{Files, Tokenizer},
};

const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// An engine that calls [`run_task`] on other machines. It may run a task more than once.
pub trait Cluster {
    /// Starts `run_task(common, task)` for each of `tasks`, each of which uses `cores`.
    fn start(&mut self, common: &str, tasks: Vec<String>, cores: u16) -> Result<()>;

    /// Waits for one more of those to end, and gives its place in `tasks` and what it returned.
    fn wait(&mut self) -> Result<(usize, String)>;
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Only counts a range's lines.
    Count(Vec<Part>),
    Tokenize(Vec<Part>),
    Curate(CurationTask),
}

/// Runs `orders`, and gives `take` each one's place and receipt.
pub(super) fn run(
    cluster: &mut dyn Cluster,
    workspace: &Workspace,
    input: StepInput,
    orders: impl Iterator<Item = Order>,
    mut take: impl FnMut(usize, Receipt),
) -> Result<()> {
    let mut context = Context::clone(&workspace.context);
    let cores = *context.options.threads.get_or_insert(1);
    let orders: Vec<_> = orders.map(|order| encode(&order)).collect();
    let count = orders.len();
    cluster.start(&format!("{RELEASE} {}", encode(&(context, input))), orders, cores)?;
    for _ in 0..count {
        let (place, result) = cluster.wait()?;
        let receipt = decode::<Result<Receipt>>(&result)??;
        // A path that is not shared leaves a worker's files on its own disk.
        if let Some(path) = block_on(workspace.lacking(&receipt))? {
            return Err(Error::invalid(format!(
                "a worker wrote {}, which is not there for this machine",
                workspace.store.url(path)
            ))
            .with_hint("give an {out} that all machines share, such as a bucket"));
        }
        take(place, receipt);
    }
    Ok(())
}

/// The receipts of all `tasks`. Each worker proves its own task done, or does it.
pub(super) fn tokenize(
    cluster: &mut dyn Cluster,
    workspace: &Workspace,
    tasks: &mut [Vec<Part>],
    report: Report,
) -> Result<Vec<Receipt>> {
    // A worker would otherwise count all the lines before its range.
    let ranges: Vec<_> =
        (0..tasks.len()).filter(|&at| plan::first_row(&mut tasks[at]).is_some()).collect();
    let counts = ranges.iter().map(|&at| Order::Count(tasks[at].clone()));
    let mut rows = vec![None; tasks.len()];
    run(cluster, workspace, StepInput::default(), counts, |at, receipt| {
        rows[ranges[at]] = receipt.rows
    })?;
    plan::number(tasks, rows);

    let mut receipts = vec![Receipt::default(); tasks.len()];
    let mut behind = 0;
    let mut tokens = 0;
    run(
        cluster,
        workspace,
        StepInput::default(),
        tasks.iter().cloned().map(Order::Tokenize),
        |at, receipt| {
            (behind, tokens) = (behind + tokenize::bytes(&tasks[at]), tokens + receipt.tokens());
            report(Step::Tokenizing, behind, tokens);
            receipts[at] = receipt;
        },
    )?;
    Ok(receipts)
}

/// A worker's side of a [`Cluster`]. A failure too is in the string that it returns.
pub fn run_task(common: &str, task: &str) -> String {
    encode(&run_order(common, task))
}

fn run_order(common: &str, task: &str) -> Result<Receipt> {
    let Some((RELEASE, common)) = common.split_once(' ') else {
        let message = format!("a worker has Shardmill {RELEASE}; install the same release on all");
        return Err(Error::invalid(message));
    };
    let (context, mut input): (Context, StepInput) = decode(common)?;
    let workspace = Workspace { store: context.options.open_output()?, context: context.into() };
    let result = match decode(task)? {
        Order::Count(parts) => {
            let mut receipt = Receipt::default();
            tokenize::hash_inputs(&workspace.context.options, vec![parts], |_, digest| {
                receipt.rows = digest.rows
            })?;
            return Ok(receipt);
        }
        Order::Tokenize(parts) => {
            let tokenizer = tokenizer(&workspace.context)?;
            let receipts =
                tokenize::complete(&workspace, &tokenizer, vec![parts], &mut |_, _, _| {});
            receipts.map(|mut receipts| receipts.swap_remove(0))
        }
        Order::Curate(task) => {
            if matches!(task.work, Work::Index(_) | Work::IndexOther(_)) {
                input.tokenizer = Some(tokenizer(&workspace.context)?);
            }
            task.run(&workspace, &input)
        }
    };
    // A worker that was given up for dead may end after the commit, and then clears up after
    // itself.
    let lost_race = |error: Error| matches!(error.kind(), ErrorKind::Exists | ErrorKind::Conflict);
    if Draft::check_next(&workspace.store, workspace.context.version).is_err_and(lost_race) {
        remove_work_files(&workspace.store);
    }
    result
}

/// A worker's process runs many tasks, and loads their tokenizer once.
fn tokenizer(context: &Context) -> Result<Arc<Tokenizer>> {
    static LOADED: Mutex<Option<(Hash, Arc<Tokenizer>)>> = Mutex::new(None);
    let mut loaded = LOADED.lock();
    if let Some((_, tokenizer)) = loaded.as_ref().filter(|(of, _)| *of == context.settings) {
        return Ok(Arc::clone(tokenizer));
    }
    let files = Files::of(&context.options)?;
    if files.hash() != context.tokenizer_files {
        return Err(Error::invalid(format!(
            "a worker finds other files for the tokenizer {}; put them where all machines see the same",
            context.options.tokenizer
        )));
    }
    let tokenizer = Arc::new(Tokenizer::load(&files, &context.options)?);
    *loaded = Some((context.settings, Arc::clone(&tokenizer)));
    Ok(tokenizer)
}

fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}

fn decode<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::invalid(format!("a task's message cannot be read: {error}")))
}
