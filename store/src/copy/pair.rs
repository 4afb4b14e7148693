//! Two logs, and the steps by which a commit of one becomes a commit of the other.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::{Instant, sleep};

use super::{
    Item, Only, Options, Progress,
    held::Held,
    plan::{self, Rewound},
    transfer::{Need, Transfer},
};
use crate::{
    Error, ErrorKind, FileRef, Listed, Priority, RateLimit, Result, Store, check_writable,
    is_temporary,
    log::{Action, Commit, Kind, Log, State, copy_holder, now},
    with_priority,
};

/// A killed copy keeps a prune from deleting files for this long at most.
const LEASE_SECONDS: u64 = 3600;

/// Which files at the destination are taken to be whole if their size is right.
#[derive(Clone, Copy, PartialEq)]
enum Trust {
    Nothing,
    Committed,
    Everything,
}

/// A source and a destination. It is public for the checkpointer's mirrors, and may change.
pub struct Pair {
    source: Log,
    destination: Log,
    transfer: Transfer,
    trust: Trust,
    /// The runs in which the source has come at least as far as the destination.
    led: BTreeSet<String>,
    /// The files that are known to be whole at the destination.
    provided: HashSet<String>,
    /// The files that the destination's commits list.
    held: Held,
}

impl Pair {
    async fn open(transfer: Transfer, trust: Trust) -> Result<Self> {
        // The destination is read first, so that it never seems to be ahead of a busy source.
        let destination = Log::open(Arc::clone(&transfer.destination)).await?;
        let source = Log::open(Arc::clone(&transfer.source)).await?;
        let pair = Self {
            source,
            destination,
            transfer,
            trust,
            led: BTreeSet::new(),
            provided: HashSet::new(),
            held: Held::default(),
        };
        pair.check_contents().await?;
        Ok(pair)
    }

    pub(super) async fn for_copy(
        source: &Arc<dyn Store>,
        destination: &Arc<dyn Store>,
        options: &Options,
        progress: &Progress,
    ) -> Result<Self> {
        let limit = RateLimit::new(options.limit);
        let destination = limit.reads(&limit.writes(destination));
        let transfer =
            Transfer { source: Arc::clone(source), destination, progress: progress.clone() };
        let trust = if options.quick { Trust::Committed } else { Trust::Nothing };
        let pair = Self::open(transfer, trust).await?;
        if let Err(error) = pair.destination().readable_after(0) {
            ::log::warn!("{error}, or move its log folder away and copy again");
        }
        Ok(pair)
    }

    /// For a mirror of one run. It follows its source wherever that goes, and is not read back.
    pub async fn for_mirror(
        source: &Arc<dyn Store>,
        mirror: &Arc<dyn Store>,
        run: &str,
        progress: &Progress,
    ) -> Result<Self> {
        let [source, destination] =
            [source, mirror].map(|it| with_priority(it, Priority::Background));
        let transfer = Transfer { source, destination, progress: progress.clone() };
        Self::open(transfer, Trust::Everything).await?.following(run)
    }

    pub(super) fn source_log(&mut self) -> &mut Log {
        &mut self.source
    }

    /// As good as a new [`for_mirror`](Self::for_mirror), but reads only what the logs have gained.
    pub async fn renewed(mut self, run: &str) -> Result<Self> {
        // An entry that was unreadable may have been restored.
        let is_sound = |state: &State| state.entries > 0 && state.unreadable.is_empty();
        if !(is_sound(self.destination())
            && is_sound(self.source())
            && self.destination.ends_as_it_did().await == Ok(true))
        {
            return Self::open(self.transfer, self.trust).await?.following(run);
        }
        self.destination.refresh().await?;
        self.source.refresh_or_reopen().await?;
        self.led.clear();
        self.provided.clear();
        self.check_contents().await?;
        self.following(run)
    }

    fn following(mut self, run: &str) -> Result<Self> {
        if self.source().is_stranger_to(self.destination(), run) {
            return Err(self.refusal(format!("holds another run named {run:?}")));
        }
        let order = |state: &State| state.newest(run).map(|record| record.commit.order());
        if order(self.source()) >= order(self.destination()) {
            self.led.insert(run.into());
        }
        Ok(self)
    }

    /// The source's log, as far as it has been read.
    pub fn source(&self) -> &State {
        self.source.state()
    }

    /// The destination's log, as far as it has been read.
    pub fn destination(&self) -> &State {
        self.destination.state()
    }

    /// The destination's log, for pruning it.
    pub fn destination_log(&mut self) -> &mut Log {
        &mut self.destination
    }

    /// Whether the destination has the commit.
    pub fn has(&self, commit: &Commit) -> bool {
        self.destination().find(&commit.id).is_some()
    }

    /// Whether the destination lacks the commit, and can still take it.
    pub fn accepts(&self, commit: &Commit) -> bool {
        self.led.contains(&commit.run) && plan::accepts(self.destination(), commit)
    }

    fn refusal(&self, what: String) -> Error {
        Error::new(ErrorKind::Exists, format!("{} {what}", self.transfer.destination.location()))
            .with_hint("copy to a new place")
    }

    async fn check_contents(&self) -> Result<()> {
        let kind = |state: &State| state.commits.first().map(|record| record.commit.kind);
        let what = match (kind(self.source()), kind(self.destination())) {
            (Some(Kind::Dataset), Some(Kind::Checkpoint)) => "checkpoints, not a dataset".into(),
            (Some(Kind::Checkpoint), Some(Kind::Dataset)) => "a dataset, not checkpoints".into(),
            (Some(_), None) if self.destination().runs.is_empty() => {
                let files = self.transfer.destination.list("").await?;
                let Some(stray) = plan::stray(self.source(), &files) else { return Ok(()) };
                format!("other files, such as {}", stray.path)
            }
            _ => return Ok(()),
        };
        Err(self.refusal(format!("holds {what}")))
    }

    /// The commits to copy or check. It fails if the destination has gone a way of its own.
    pub(super) async fn choose(&mut self, only: Option<&Only>) -> Result<Vec<Commit>> {
        let from = self.transfer.source.location().to_owned();
        let wanted = plan::wanted(&from, self.source(), only)?;
        let runs: BTreeSet<_> = wanted.iter().map(|commit| &commit.run).collect();
        for run in runs {
            let Some(last) = wanted.iter().rfind(|commit| commit.run == *run) else { continue };
            let led = match self.destination.state().newest(run) {
                Some(theirs) => self.source.has_reached(&theirs.commit).await?,
                None => true,
            };
            if led {
                self.led.insert(run.clone());
            }
            if self.has(last) || self.accepts(last) {
                continue;
            }
            let ahead = !led && self.destination.has_reached(last).await?;
            if ahead && only.is_none() {
                continue;
            }
            let what = match last.kind {
                _ if led || ahead => {
                    format!("has gone on past {}, and cannot take it", Item::of(last))
                }
                Kind::Dataset => format!("holds another dataset, or a version that {from} lacks"),
                Kind::Checkpoint if self.source().is_stranger_to(self.destination(), run) => {
                    format!("holds another run named {run:?}")
                }
                Kind::Checkpoint => format!("and {from} have each gone on with run {run:?} alone"),
            };
            return Err(self.refusal(what));
        }
        Ok(wanted)
    }

    /// Makes the commit whole and visible at the destination. It gives `false` if the source has
    /// pruned it.
    pub async fn bring(&mut self, commit: &Commit) -> Result<bool> {
        let brought = if self.has(commit) {
            self.provide(commit.all_files().collect()).await
        } else {
            self.add(commit).await
        };
        if brought.as_ref().is_err_and(|error| error.kind() == ErrorKind::Damaged) {
            self.source.refresh().await?;
            if self.source().find(&commit.id).is_none() {
                return Ok(false);
            }
        }
        brought?;
        self.follow_pins(&commit.id).await?;
        Ok(true)
    }

    async fn add(&mut self, commit: &Commit) -> Result<()> {
        check_writable(&*self.transfer.destination).await?;
        // A file from another commit's folder is garbage to a prune until this one holds it.
        let held = self.held.by(self.destination.state());
        let own = format!("{}/", plan::folder(&commit.root));
        let exposed = commit.kind == Kind::Checkpoint
            && commit.all_files().any(|f| !f.path.starts_with(&own) && !held.contains_key(&f.path));
        let holder = copy_holder(&commit.id);
        if exposed {
            let pin = |state: &State| {
                let (id, holder) = (state.commits.last()?.commit.id.clone(), holder.clone());
                Some(Action::Pin { id, holder, until: Some(now() + LEASE_SECONDS) })
            };
            self.destination.append(|state| Ok(pin(state))).await?;
        }
        let added = self.write_and_commit(commit).await;
        let unpin = |state: &State| {
            let pinned = state.commits.iter().find(|record| record.pins.contains_key(&holder))?;
            let (id, holder) = (pinned.commit.id.clone(), holder.clone());
            Some(Action::Pin { id, holder, until: Some(0) })
        };
        if unpin(self.destination()).is_some() {
            return added.and(self.destination.append(|state| Ok(unpin(state))).await);
        }
        added
    }

    async fn write_and_commit(&mut self, commit: &Commit) -> Result<()> {
        let (run, generation) = (&commit.run, commit.generation);
        let head = self.destination().newest(run).map(|record| record.commit.id.clone());
        let held = self.held.by(self.destination.state());
        let (shared, fresh): (Vec<_>, Vec<_>) =
            commit.all_files().partition(|file| held.contains_key(&file.path));
        self.provide(commit.all_files().skip(1).collect()).await?;

        let source = self.source.state();
        let place = self.transfer.destination.location().to_owned();
        let changed = |what: &str| {
            Error::new(ErrorKind::Conflict, format!("{place} {what} during the copy"))
                .with_hint("copy again")
        };
        let claim = |state: &State| {
            let newest = state.newest(run).map(|record| &record.commit.id);
            if newest != head.as_ref() && newest.is_none_or(|id| source.find(id).is_none()) {
                return Err(changed("took a commit from another writer"));
            }
            let (run, job) = (run.clone(), commit.job().into());
            let needed = state.writers(&run).generation < generation;
            Ok(needed.then_some(Action::Claim { run, job, generation }))
        };
        self.destination.append(claim).await?;
        // The root comes after the claim: a folder with a root and no log reads as a lost log.
        self.provide(vec![&commit.root]).await?;
        let gone = self.transfer.absent(&fresh).await?;
        for file in &gone {
            self.provided.remove(&file.path);
        }
        self.provide(gone).await?;

        self.follow_rewind(run, Rewound::Revive).await?;
        let entry = |state: &State| {
            if state.find(&commit.id).is_some() {
                return Ok(None);
            }
            let held = self.held.by(state);
            match shared.iter().find(|file| !held.contains_key(&file.path)) {
                Some(file) => Err(changed(&format!("pruned {}", file.path))),
                None => Ok(Some(plan::entry(held, commit))),
            }
        };
        self.destination.append(entry).await?;
        drop(self.sweep(commit).await);
        Ok(())
    }

    /// Deletes the unfinished files that a killed copy left beside the commit's own.
    async fn sweep(&mut self, commit: &Commit) -> Result<()> {
        let store = &self.transfer.destination;
        let held = self.held.by(self.destination.state());
        let own = std::iter::once(&commit.root).chain(&commit.files);
        let folders: BTreeSet<_> = own.map(plan::folder).collect();
        for folder in folders {
            for Listed { path, .. } in store.list(folder).await? {
                if is_temporary(&path) && !held.contains_key(&path) {
                    store.delete(&path).await?;
                }
            }
        }
        Ok(())
    }

    async fn provide(&mut self, mut files: Vec<&FileRef>) -> Result<()> {
        files.retain(|file| !self.provided.contains(&file.path));
        if files.is_empty() {
            return Ok(());
        }
        let held = self.held.by(self.destination.state());
        let mut needs = Vec::new();
        for &file in &files {
            let theirs = held.get(&file.path);
            if file.path.starts_with("log/") || theirs.is_some_and(|theirs| theirs != file) {
                return Err(self.refusal(format!("has its own {}", file.path)));
            }
            let held = theirs.is_some();
            let trusted = self.trust == Trust::Everything || held && self.trust == Trust::Committed;
            needs.push(Need { file, held, trusted });
        }
        self.transfer.provide(&needs).await?;
        self.provided.extend(files.into_iter().map(|file| file.path.clone()));
        Ok(())
    }

    /// Copies one of `parts` shares of the commit's files, so that several machines can.
    pub async fn stage(&mut self, commit: &Commit, part: usize, parts: usize) -> Result<()> {
        check_writable(&*self.transfer.destination).await?;
        let mut files: Vec<_> = commit.files.iter().collect();
        files.sort_by_key(|file| std::cmp::Reverse(file.size));
        self.provide(files.into_iter().skip(part).step_by(parts).collect()).await
    }

    /// Waits for the other shares, until no further file has come for `timeout`.
    pub async fn await_shares(&self, commit: &Commit, timeout: Duration) -> Result<()> {
        let (mut absent, mut last) = (Vec::from_iter(&commit.files), Instant::now());
        loop {
            let still = self.transfer.absent(&absent).await?;
            if still.len() < absent.len() {
                (absent, last) = (still, Instant::now());
            }
            if absent.is_empty() || last.elapsed() > timeout {
                return Ok(());
            }
            sleep((last.elapsed() / 4).max(Duration::from_millis(20))).await;
        }
    }

    /// Sets aside what the source has set aside, in each run that it leads.
    pub async fn follow_rewinds(&mut self) -> Result<()> {
        for run in self.led.clone() {
            self.follow_rewind(&run, Rewound::Keep).await?;
        }
        Ok(())
    }

    async fn follow_rewind(&mut self, run: &str, rewound: Rewound) -> Result<()> {
        let source = self.source.state();
        // A commit that has come since the source was read is not this copy's to judge.
        let order = |state: &State| state.newest(run).map(|record| record.commit.order());
        let rewind = |state: &State| {
            plan::rewind(source, state, run, rewound).filter(|_| order(state) <= order(source))
        };
        if rewind(self.destination.state()).is_some() {
            self.destination.append(|state| Ok(rewind(state))).await?;
        }
        Ok(())
    }

    /// Pins the commit at the destination for those who have pinned it for good at the source.
    pub async fn follow_pins(&mut self, id: &str) -> Result<()> {
        let source = self.source.state();
        while plan::pin(source, self.destination.state(), id).is_some() {
            self.destination.append(|state| Ok(plan::pin(source, state, id))).await?;
        }
        Ok(())
    }
}
