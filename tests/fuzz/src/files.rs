//! A store's files, and changing one so that all checksums still hold.

use std::{collections::BTreeMap, fs, path::Path};

use serde_json::{Value, json};
use shardmill_store::{Bytes, Hash, Store, block_on};
use tempfile::TempDir;

use crate::edit::walk;

/// By path.
#[derive(Clone, Default)]
pub(crate) struct Files(pub BTreeMap<String, Bytes>);

/// The full name of a file or a folder in `tests`.
pub(crate) fn in_tests(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// A folder that lasts as long as this does, in memory if that can be.
pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let in_memory =
            std::env::var_os("TMPDIR").is_none().then(|| TempDir::new_in("/dev/shm").ok());
        Self(in_memory.flatten().unwrap_or_else(|| TempDir::new().unwrap()))
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.0.path().display())
    }

    /// Makes `files` all that the folder `name` holds, and gives its path.
    pub fn fill(&self, name: &str, files: &Files) -> String {
        let folder = self.path(name);
        drop(fs::remove_dir_all(&folder));
        for (path, data) in &files.0 {
            let path = Path::new(&folder).join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, data).unwrap();
        }
        folder
    }
}

impl Files {
    pub fn of(store: &dyn Store) -> Self {
        let read = |path: String| (path.clone(), block_on(store.read(&path, 0..u64::MAX)).unwrap());
        Self(block_on(store.list("")).unwrap().into_iter().map(|file| read(file.path)).collect())
    }

    pub fn read(folder: &str) -> Self {
        Self::of(&*shardmill_store::open(folder).unwrap())
    }

    pub fn golden(folder: &str) -> Self {
        Self::read(&in_tests(&format!("golden/1/{folder}")))
    }

    /// The paths that have `part` in them.
    pub fn paths(&self, part: &str) -> Vec<String> {
        self.0.keys().filter(|path| path.contains(part)).cloned().collect()
    }

    /// Of a sealed document.
    pub fn body(&self, path: &str) -> Value {
        serde_json::from_slice::<Value>(&self.0[path]).unwrap()["body"].take()
    }

    pub fn bodies(&self, paths: &[String]) -> Vec<Value> {
        paths.iter().map(|path| self.body(path)).collect()
    }

    /// A copy with other bodies in some documents. Those that name others must come first.
    pub fn with_bodies(&self, paths: &[String], bodies: &[Value]) -> Self {
        let mut files = self.clone();
        for (path, body) in paths.iter().zip(bodies) {
            if *body != self.body(path) {
                files.set_body(path, body);
            }
        }
        files
    }

    pub fn set_body(&mut self, path: &str, body: &Value) {
        self.set(path, self.sealed(path, body));
    }

    /// Changes a file, and its hash and its size wherever they were given rightly.
    pub fn set(&mut self, path: &str, data: Vec<u8>) {
        let (hash, size) = (json!(Hash::of(&data)), data.len());
        let old = self.0.insert(path.into(), data.into()).unwrap();
        let old_hash = Hash::of(&old).to_string();
        // An entry of the log is named by nothing, and may name anything else.
        let level =
            |path: &str| u8::from(path.ends_with(".json")) + u8::from(path.starts_with("log/"));
        let mut above = Vec::from_iter(self.0.keys().filter(|it| level(it) > level(path)).cloned());
        above.sort_by_key(|other| level(other));
        for other in above {
            if str::from_utf8(&self.0[&other]).is_ok_and(|text| text.contains(&old_hash)) {
                let mut body = self.body(&other);
                walk(&mut body, &mut |file| {
                    if file["hash"] == *old_hash && file["path"] == *path {
                        file["hash"] = hash.clone();
                        if file["size"] == old.len() {
                            file["size"] = size.into();
                        }
                    }
                    true
                });
                self.set_body(&other, &body);
            }
        }
    }

    fn sealed(&self, path: &str, body: &Value) -> Vec<u8> {
        let format = str::from_utf8(&self.0[path]).unwrap().split('"').nth(3).unwrap();
        let body = body.to_string();
        let sum = Hash(Hash::of(body.as_bytes()).0 ^ 1);
        format!(r#"{{"format":"{format}","version":1,"xxh3":"{sum}","body":{body}}}"#).into()
    }
}
