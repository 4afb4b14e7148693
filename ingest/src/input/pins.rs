//! Branches and tags of the Hugging Face Hub, each held at one commit.

use std::collections::BTreeMap;

use shardmill_store::{
    Error, ErrorKind, Hash, HubPath, Optional, Result, Store, block_on, hub_commit,
};

use crate::Options;

/// The commits of the revisions that have been met, by the location of each one's top folder.
#[derive(Default)]
pub(crate) struct Pins {
    commits: BTreeMap<String, String>,
    /// What the paths of the saved commits start with.
    prefix: String,
}

impl Pins {
    /// For each revision in `options`, the commit that an unfinished run with the same inputs has
    /// saved in `folder`, or else the latest.
    pub(crate) fn find(options: &Options, store: &dyn Store, folder: &str) -> Result<Self> {
        let inputs = Hash::of(options.inputs.join("\0").as_bytes());
        let prefix = format!("{folder}/commit-{inputs}");
        let mut commits = BTreeMap::new();
        for location in options.clone().locations_mut() {
            let Some(place) = HubPath::parse(location)?.map(|it| it.root()) else { continue };
            let root = place.to_string();
            if place.is_pinned() || commits.contains_key(&root) {
                continue;
            }
            let path = path_of(&prefix, &root);
            let latest = hub_commit(&place, options.storage_timeout);
            let saved = saved(store, &path)?.filter(|commit| place.at(commit).is_pinned());
            if let (Some(saved), Ok(latest)) = (&saved, &latest)
                && saved != latest
            {
                log::warn!(
                    "{root} has changed, and is read at commit {saved}, where this ingest began; \
                     to read its latest commit, delete {}",
                    store.url(&path)
                );
            }
            commits.insert(root, saved.map_or(latest, Ok)?);
        }
        Ok(Self { commits, prefix })
    }

    /// `options`, with those commits in place of their branches and tags.
    pub(crate) fn held(&self, options: &Options) -> Options {
        let mut options = options.clone();
        for location in options.locations_mut() {
            if let Ok(Some(place)) = HubPath::parse(location)
                && let Some(commit) = self.commits.get(&place.root().to_string())
            {
                *location = place.at(commit).to_string();
            }
        }
        options
    }

    /// `location`, with a commit in place of its branch or tag if it is on the Hub.
    pub(super) fn pin(&mut self, location: &str, timeout: Option<f64>) -> Result<String> {
        let Some(place) = HubPath::parse(location)? else { return Ok(location.into()) };
        if place.is_pinned() {
            return Ok(place.to_string());
        }
        let root = place.root().to_string();
        if !self.commits.contains_key(&root) {
            self.commits.insert(root.clone(), hub_commit(&place, timeout)?);
        }
        Ok(place.at(&self.commits[&root]).to_string())
    }

    /// Saves the commits for later runs, and for the other elements of a job array.
    pub(crate) fn save(&self, store: &dyn Store) -> Result<()> {
        for (root, commit) in &self.commits {
            let path = path_of(&self.prefix, root);
            match block_on(store.create(&path, commit.clone().into())) {
                Err(error) if error.kind() == ErrorKind::Exists => {}
                created => created?,
            }
            if saved(store, &path)?.is_some_and(|saved| saved != *commit) {
                let message = format!(
                    "{root} changed while this ingest started, and {} names another commit; run \
                     it again, or delete that file if no other run is under way",
                    store.url(&path)
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
        Ok(())
    }
}

fn path_of(prefix: &str, root: &str) -> String {
    format!("{prefix}-{}", Hash::of(root.as_bytes()))
}

fn saved(store: &dyn Store, path: &str) -> Result<Option<String>> {
    let data = block_on(store.read(path, 0..64)).optional()?;
    Ok(data.map(|data| String::from_utf8_lossy(&data).into()))
}

/// A file's name without its commit, which is the same in every version of a repository.
pub(crate) fn unpinned(name: &str) -> String {
    HubPath::parse(name).ok().flatten().map_or_else(|| name.into(), |it| it.at("").to_string())
}
