//! The user's files, folders and globs, to a list of files in a fixed order.

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use globset::GlobBuilder;
use shardmill_store::{Error, ErrorKind, Result, Store, block_on};

use super::Input;
use crate::{Format, Options};

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];
const ARCHIVES: [&str; 4] = ["gz", "gzip", "zst", "zstd"];
/// What publishers, the Hub, `datasets` and Spark put beside a corpus, without extensions.
const COMPANIONS: [&str; 13] = [
    "readme",
    "license",
    "licence",
    "checksums",
    "md5sums",
    "sha1sums",
    "sha256sums",
    "sha512sums",
    "dataset_info",
    "dataset_infos",
    "_success",
    "_metadata",
    "_common_metadata",
];
/// The extensions of a single file's checksum.
const CHECKSUMS: [&str; 4] = [".md5", ".sha1", ".sha256", ".sha512"];
const NAMES_SHOWN: usize = 5;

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
    warn_of_repeats(&inputs);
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
        let texts = found.iter().filter(|file| file.format == Format::Text);
        if texts.clone().count() < found.len() {
            let what = "beside JSON Lines or Parquet, each of these is taken as one text";
            warn(what, texts.map(|file| &*file.name));
        }
        Ok(found)
    }

    /// `None` if no file has exactly this name.
    fn size_of_file(&mut self, argument: &str) -> Result<Option<u64>> {
        let size =
            match argument.split_once("://") {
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
                    Err(error) => Err(broken_link(argument)
                        .unwrap_or_else(|| Error::io("open", argument, &error))),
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
        let descends = pattern.is_some_and(|pattern| pattern.contains('/'));
        let (mut inputs, mut passed) = (Vec::new(), Vec::new());
        for file in block_on(self.store(folder)?.list(""))? {
            if (hidden(&file.path) && !wants_hidden)
                || ours.iter().flatten().any(|ours| file.path.starts_with(ours))
            {
                continue;
            }
            let name = (file.size == 0).then(|| format!("{folder}{}", file.path));
            match (matches(&file.path), name.as_deref().and_then(broken_link)) {
                (true, None) => inputs.push(self.input(folder, file.path, file.size)?),
                (true, Some(error)) => return Err(error),
                (false, Some(_)) if descends => passed.extend(name),
                (false, _) => {}
            }
        }
        warn("broken links, which may stand for folders with matching files", passed);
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
        let holds_records =
            format_of(&name).is_ok_and(|kind| kind != Format::Text && !name.ends_with(".json"));
        CHECKSUMS.iter().any(|extension| name.ends_with(extension))
            || (COMPANIONS.contains(&name.split('.').next().unwrap_or_default()) && !holds_records)
    };
    let mut others = files.iter().filter(|file| !is_companion(file)).peekable();
    if others.peek().is_some() && others.all(|file| file.format != Format::Text) {
        let left: Vec<_> = files.extract_if(.., |file| is_companion(file)).collect();
        warn("left out as notes about the data", left.iter().map(|file| &*file.name));
    }
    files
}

/// Of a file that is reached twice, or that stands beside a compressed one of the same name.
fn warn_of_repeats(inputs: &[Input]) {
    let (mut seen, mut repeats) = (HashMap::new(), Vec::new());
    for (number, Input { name, .. }) in inputs.iter().enumerate() {
        let unpacked = name.rsplit_once('.').filter(|_| is_archive(name)).map(|(stem, _)| stem);
        let spellings = unpacked.into_iter().chain([&**name]).map(resolve);
        let first = spellings.map(|spelling| *seen.entry(spelling).or_insert(number)).min();
        if let Some(first) = first.filter(|first| *first < number) {
            repeats.push(format!("{name} after {}", inputs[first].name));
        }
    }
    warn("these seem to repeat an earlier input, and their documents are kept again", repeats);
}

/// One warning for all `names`, if there are any.
fn warn(what: &str, names: impl IntoIterator<Item: Into<String>>) {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(NAMES_SHOWN).map(Into::into).collect();
    match names.count() {
        _ if shown.is_empty() => {}
        0 => log::warn!("{what}: {}", shown.join(", ")),
        more => log::warn!("{what}: {} and {more} more", shown.join(", ")),
    }
}

/// The error for a link that leads nowhere, if `name` is one.
fn broken_link(name: &str) -> Option<Error> {
    let target = fs::read_link(name).ok()?;
    matches!(Path::new(name).try_exists(), Ok(false)).then(|| {
        Error::invalid(format!(
            "{name} is a link to {}, which does not exist; mend or remove the link",
            target.display()
        ))
    })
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
