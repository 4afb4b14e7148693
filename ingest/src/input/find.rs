//! The user's files, folders and globs, to a list of files in a fixed order.

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use globset::GlobBuilder;
use shardmill_store::{Error, ErrorKind, Result, Store, block_on};

use super::Input;
use crate::{Format, Options};

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];
const ARCHIVES: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
/// What the Hub, `datasets` and Spark put beside a corpus, without extensions.
const COMPANIONS: [&str; 7] = [
    "readme",
    "license",
    "dataset_info",
    "dataset_infos",
    "_success",
    "_metadata",
    "_common_metadata",
];

/// The files of each argument in turn, sorted by path within a folder or a glob.
pub(crate) fn find(options: &Options) -> Result<Vec<Input>> {
    let mut finder = Finder { options, stores: HashMap::new() };
    let mut inputs = Vec::new();
    for argument in &options.inputs {
        inputs.extend(finder.expand(argument.strip_prefix("file://").unwrap_or(argument))?);
    }
    if inputs.is_empty() {
        return Err(Error::invalid("there is no input; give files, folders or globs"));
    }
    Ok(inputs)
}

/// The folder of a location, with its last slash, and the name in it.
pub(crate) fn split(location: &str) -> (&str, &str) {
    location.split_at(location.rfind('/').map_or(0, |slash| slash + 1))
}

struct Finder<'a> {
    options: &'a Options,
    /// By folder, so that a thousand arguments in one bucket share their connections.
    stores: HashMap<String, Arc<dyn Store>>,
}

impl Finder<'_> {
    fn expand(&mut self, argument: &str) -> Result<Vec<Input>> {
        if let Some(size) = self.size_of_file(argument)? {
            let (folder, name) = split(argument);
            return Ok(vec![self.input(folder, name.into(), size)?]);
        }
        let wildcard = argument.find(WILDCARDS).filter(|_| !Path::new(argument).is_dir());
        let found = match wildcard {
            Some(at) => {
                let (folder, _) = split(&argument[..at]);
                self.list(folder, Some(&argument[folder.len()..]))?
            }
            None if argument.is_empty() => Vec::new(),
            None if resolve(argument) == resolve(&self.options.out) => {
                let message = format!("{argument} is both an input and --out; give another --out");
                return Err(Error::invalid(message));
            }
            None => {
                let folder = format!("{}/", argument.trim_end_matches('/'));
                without_companions(self.list(&folder, None)?)
            }
        };
        if found.is_empty() {
            let message = match wildcard {
                Some(_) => format!("no file matches {argument}"),
                None if Path::new(argument).is_dir() => format!("{argument} holds no files"),
                None => format!("there is no file or folder {argument}"),
            };
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        Ok(found)
    }

    /// `None` if no file has exactly this name.
    fn size_of_file(&mut self, argument: &str) -> Result<Option<u64>> {
        let size = match argument.split_once("://") {
            Some((_, rest)) if !rest.contains('/') || rest.ends_with('/') => return Ok(None),
            Some(_) => {
                let (folder, name) = split(argument);
                block_on(self.store(folder)?.size(name))
            }
            // A store would open the file, which for a pipe waits for a writer.
            None => match fs::metadata(argument) {
                Ok(info) if info.is_dir() => return Ok(None),
                Ok(info) if info.is_file() => Ok(info.len()),
                Ok(_) => Err(Error::invalid(format!(
                    "{argument} is a pipe or a device; save its contents in a file first"
                ))),
                Err(error) => Err(Error::io("open", argument, &error)),
            },
        };
        match size {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            size => size.map(Some),
        }
    }

    /// The files in `folder` that match, but for hidden ones and those of the output.
    fn list(&mut self, folder: &str, pattern: Option<&str>) -> Result<Vec<Input>> {
        let compile = |pattern: &str| {
            let glob =
                GlobBuilder::new(pattern.trim_end_matches('/')).literal_separator(true).build();
            glob.map(|glob| glob.compile_matcher()).map_err(|e| Error::invalid(e.to_string()))
        };
        let glob = pattern.map(compile).transpose()?;
        // A folder that matches stands for its files, as it would after a shell's expansion.
        let matches = |path: &str| {
            let mut places = Path::new(path).ancestors().filter(|place| *place != Path::new(""));
            glob.as_ref().is_none_or(|glob| places.any(|place| glob.is_match(place)))
        };
        let hidden = |path: &str| path.split('/').any(|part| part.starts_with('.'));
        let wants_hidden = pattern.is_some_and(hidden);
        let output = resolve(&self.options.out);
        let output = output.strip_prefix(&resolve(folder));
        // A dataset's own files are under these two folders.
        let ours = output.map(|output| ["data", "log"].map(|name| format!("{output}{name}/")));
        let ours = ours.filter(|_| output != Some(""));
        let mut inputs = Vec::new();
        for file in block_on(self.store(folder)?.list(""))? {
            if matches(&file.path)
                && (wants_hidden || !hidden(&file.path))
                && !ours.iter().flatten().any(|ours| file.path.starts_with(ours))
            {
                inputs.push(self.input(folder, file.path, file.size)?);
            }
        }
        Ok(inputs)
    }

    fn store(&mut self, folder: &str) -> Result<Arc<dyn Store>> {
        if !self.stores.contains_key(folder) {
            let store = shardmill_store::open(if folder.is_empty() { "." } else { folder })?;
            self.stores.insert(folder.into(), store);
        }
        Ok(Arc::clone(&self.stores[folder]))
    }

    fn input(&mut self, folder: &str, path: String, size: u64) -> Result<Input> {
        let name = format!("{folder}{path}");
        let format = self.options.format.map_or_else(|| format_of(&name), Ok)?;
        Ok(Input { name: name.into(), size, format, store: self.store(folder)?, path })
    }
}

/// A folder's files, less its notes about them if all the others hold records.
fn without_companions(mut files: Vec<Input>) -> Vec<Input> {
    let is_companion = |file: &Input| {
        let name = split(&file.path).1.to_ascii_lowercase();
        COMPANIONS.contains(&name.split('.').next().unwrap_or_default())
            && !format_of(&name).is_ok_and(|kind| kind != Format::Text && !name.ends_with(".json"))
    };
    let mut others = files.iter().filter(|file| !is_companion(file)).peekable();
    if others.peek().is_some() && others.all(|file| file.format != Format::Text) {
        let left: Vec<_> = files.extract_if(.., |file| is_companion(file)).collect();
        if let [first, more @ ..] = &left[..] {
            let more =
                if more.is_empty() { "".into() } else { format!(" and {} more", more.len()) };
            log::warn!("left out as notes about the data: {}{more}", first.name);
        }
    }
    files
}

/// One spelling for each folder that exists, with a slash at its end.
fn resolve(location: &str) -> String {
    let location = location.strip_prefix("file://").unwrap_or(location);
    let full = fs::canonicalize(if location.is_empty() { "." } else { location });
    let full = full.map_or_else(|_| location.into(), |full| full.to_string_lossy().into_owned());
    format!("{}/", full.trim_end_matches('/'))
}

pub(super) fn is_archive(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, last)| ARCHIVES.contains(&&*last.to_ascii_lowercase()))
}

fn format_of(location: &str) -> Result<Format> {
    let name = split(location).1.to_ascii_lowercase();
    let mut extensions = name.rsplit('.').take(name.matches('.').count());
    match extensions.find(|last| !ARCHIVES.contains(last)) {
        Some("jsonl" | "ndjson" | "jsonlines" | "json") => Ok(Format::Jsonl),
        Some("parquet" | "parq" | "pq") => Ok(Format::Parquet),
        Some(kind @ ("csv" | "tsv" | "arrow" | "xz" | "bz2" | "lz4" | "zip" | "tar" | "tgz")) => {
            Err(Error::invalid(format!(
                "{location}: .{kind} files cannot be read; convert it to JSON Lines (plain, gzip \
                 or zstd) or Parquet, or give --format text to take it as plain text"
            )))
        }
        _ => Ok(Format::Text),
    }
}
