//! What a run's stores hold between them.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::future::{join, join_all};
use shardmill_store::{
    Error, ErrorKind, Result, Store,
    log::{Record, State, Status},
};
use tokio::{sync::watch, time::sleep};

use super::Mirrors;
use crate::history::open_log;

/// Once the run's own store has shown a checkpoint, a mirror has this long to show a newer one.
const MIRROR_PATIENCE: Duration = Duration::from_secs(20);

/// The logs of a run's stores.
pub(crate) struct Survey {
    /// The log of its own store, with the run's checkpoints from all of them.
    pub state: State,
    /// Each store's own, in the order of [`Mirrors::stores`]. `None` if it was not reached.
    logs: Vec<Option<State>>,
    stores: Vec<Arc<dyn Store>>,
}

impl Survey {
    /// Which stores have the checkpoint, the run's own first.
    pub(crate) fn holders(&self, id: &str) -> Vec<usize> {
        let holds = |at: &usize| self.logs[*at].as_ref().is_some_and(|log| log.find(id).is_some());
        (0..self.logs.len()).filter(holds).collect()
    }

    /// The same, as stores.
    pub(crate) fn stores_with(&self, id: &str) -> Vec<Arc<dyn Store>> {
        self.holders(id).into_iter().map(|at| Arc::clone(&self.stores[at])).collect()
    }

    /// What one store's log says.
    pub(crate) fn alone(store: &Arc<dyn Store>, state: &State) -> Self {
        Self {
            state: state.clone(),
            logs: vec![Some(state.clone())],
            stores: vec![Arc::clone(store)],
        }
    }
}

impl Mirrors {
    /// Reads all logs. A store that cannot be reached is never taken for empty: the run's own must
    /// answer, and so must every mirror unless the run's own has a checkpoint.
    pub(crate) async fn survey(&self) -> Result<Survey> {
        let (stores, run) = (self.stores(), &self.options.run);
        let (settled, _listener) = watch::channel(false);
        let own = async {
            let state = self.open_primary().await.map(|log| log.state().clone());
            settled.send_replace(!state.as_ref().is_ok_and(|state| state.newest(run).is_none()));
            state
        };
        let look = |store| look(store, settled.subscribe());
        let (own, others) = join(own, join_all(stores[1..].iter().map(look))).await;
        let own = own.map_err(|error| match (error.kind(), stores.get(1)) {
            (ErrorKind::Unavailable | ErrorKind::Refused, Some(mirror)) => {
                let remedy =
                    format!("to go on without it, save to its mirror {}", mirror.location());
                Error::new(error.kind(), format!("{error}; {remedy}"))
            }
            _ => error,
        })?;

        let mut logs = vec![Some(own.clone())];
        for (store, log) in stores[1..].iter().zip(others) {
            let (primary, mirror) = (self.primary.location(), store.location());
            // The entry that cannot be read may have been the mirror's only checkpoint.
            let whole = |log: State| match log.newest(run) {
                None => log.readable_after(0).map(|()| log),
                Some(_) => Ok(log),
            };
            match log.and_then(whole) {
                Ok(log) if own.is_stranger_to(&log, run) => {
                    return Err(Error::invalid(format!(
                        "the mirror {mirror} holds another run named {run:?} than {primary}; name \
                         a new place as the mirror"
                    )));
                }
                Ok(log) => logs.push(Some(log)),
                Err(error) if own.newest(run).is_some() => {
                    log::warn!("going on without the mirror {mirror}: {error}");
                    logs.push(None);
                }
                Err(error) => {
                    return Err(error.context(format!(
                        "{primary} has no checkpoint, and its mirror may have one (mend the \
                         mirror, or leave it out)"
                    )));
                }
            }
        }
        self.note_claims(logs[1..].iter().flatten());
        let state = merge(&own, &Vec::from_iter(logs[1..].iter().flatten()), run);
        Ok(Survey { state, logs, stores })
    }
}

async fn look(store: &Arc<dyn Store>, mut settled: watch::Receiver<bool>) -> Result<State> {
    let give_up = async {
        drop(settled.wait_for(|settled| *settled).await);
        sleep(MIRROR_PATIENCE).await;
    };
    tokio::select! {
        log = open_log(store) => Ok(log?.state().clone()),
        () = give_up => {
            let message = format!("it did not answer within {MIRROR_PATIENCE:?}");
            Err(Error::new(ErrorKind::Unavailable, message))
        }
    }
}

/// `own`, with the run's checkpoints from all logs in the order of their generation and counter.
/// Whether one is live is for the log that has come furthest to say.
fn merge(own: &State, mirrors: &[&State], run: &str) -> State {
    let mut merged = own.clone();
    if mirrors.is_empty() {
        return merged;
    }
    let order = |record: Option<&Record>| record.map(|record| record.commit.order());
    // Two jobs get one generation if the second could not reach the mirror. Its own store has it.
    let rival = |Record { commit, .. }: &Record| {
        let ours = own.newest(run).map(|record| &record.commit);
        ours.is_some_and(|ours| ours.generation == commit.generation && ours.job() != commit.job())
    };
    let newest = |log: &State| {
        let mut records = log.commits.iter().filter(|record| record.commit.run == run);
        order(records.rfind(|record| !rival(record)))
    };
    let mut logs = Vec::from_iter(std::iter::once(own).chain(mirrors.iter().copied()).enumerate());
    logs.sort_by_key(|(at, log)| (Reverse(newest(log)), *at > 0, order(log.live(run).next_back())));

    let (mut records, mut seen) = (Vec::new(), HashSet::new());
    let first = logs[0].1;
    let set_aside = (order(first.live(run).next_back()), newest(first));
    for (rank, (_, log)) in logs.iter().enumerate() {
        for record in log.commits.iter().filter(|r| r.commit.run == run && !rival(r)) {
            if seen.insert(&record.commit.id) {
                let (mut record, place) = (record.clone(), order(Some(record)));
                if rank > 0 && set_aside.0 < place && place < set_aside.1 {
                    record.status = Status::Rewound;
                }
                records.push(record);
            }
        }
    }
    records.sort_by_key(|record| record.commit.order());
    // Numbers are the own log's, so that they still say which of its unreadable entries are later.
    let numbers: HashMap<_, _> = own.commits.iter().map(|r| (&r.commit.id, r.number)).collect();
    let mut number = 0;
    for record in &mut records {
        number = numbers.get(&record.commit.id).copied().unwrap_or(number);
        record.number = number;
    }
    merged.commits.retain(|record| record.commit.run != run);
    merged.commits.append(&mut records);
    merged
}
