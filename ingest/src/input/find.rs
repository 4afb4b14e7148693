//! The user's files, folders and globs, to a list of files in a fixed order.

use std::{fs, num::NonZero, path::Path, time::SystemTime};

use shardmill_store::{Error, ErrorKind, Location, Optional, Result, block_on};

use super::{
    Part, Pins, Span, Stores,
    companions::{self, warn},
    dataset,
    glob::Glob,
    repeats, splits, unpack,
};
use crate::{Format, Options};

pub(super) const STANDARD_INPUT: &str = "-";
const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

/// The files of each argument in turn, sorted by path within a folder or a glob, and each once.
pub(crate) fn find(options: &Options) -> Result<Vec<Part>> {
    find_where(options, &|_| true)
}

/// [`find`], with only those files of a folder or a glob that are `wanted`. There may be none.
pub(crate) fn find_where(options: &Options, wanted: &dyn Fn(&Part) -> bool) -> Result<Vec<Part>> {
    let mut finder = Finder { options, wanted, stores: Stores::new(options.storage_timeout) };
    let mut inputs = Vec::new();
    let mut pins = Pins::default();
    for argument in &options.inputs {
        let argument = &pins.pin(argument, options.storage_timeout)?;
        inputs.extend(finder.expand(Location::parse(argument).local_path().unwrap_or(argument))?);
    }
    if options.inputs.is_empty() {
        return Err(Error::invalid("there is no input; give files, folders or globs"));
    }
    if inputs.iter().filter(|input| *input.name == *STANDARD_INPUT).count() > 1 {
        return Err(Error::invalid("standard input can be read only once, and - is given twice"));
    }
    repeats::without(inputs, &mut finder.stores)
}

/// The folder of a location, with its last slash, and the name in it.
pub(crate) fn split(location: &str) -> (&str, &str) {
    location.split_at(location.rfind('/').map_or(0, |slash| slash + 1))
}

struct Finder<'a> {
    options: &'a Options,
    wanted: &'a dyn Fn(&Part) -> bool,
    stores: Stores,
}

impl Finder<'_> {
    fn expand(&mut self, argument: &str) -> Result<Vec<Part>> {
        if let Some(file) = self.one_file(argument)? {
            return Ok(vec![file]);
        }
        let wildcard = argument.find(WILDCARDS).filter(|_| !Path::new(argument).is_dir());
        let glob = wildcard.map(|at| argument.split_at(split(&argument[..at]).0.len()));
        let whole = format!("{}/", argument.trim_end_matches('/'));
        let folder = glob.map_or(&*whole, |(folder, _)| folder);
        let mut found = match glob {
            Some((_, pattern)) => self.list(folder, Some(pattern))?,
            None if argument.is_empty() => Vec::new(),
            None if resolve(argument) == resolve(&self.options.out) => {
                let message = format!("{argument} is both an input and the output");
                return Err(Error::invalid(message).with_hint("give another {out}"));
            }
            None => self.list(folder, None)?,
        };
        if found.is_empty() {
            let message = match wildcard {
                Some(_) => format!("no file matches {argument}"),
                None if Path::new(argument).is_dir() => format!("{argument} holds no files"),
                None => format!("there is no file or folder {argument}"),
            };
            return Err(Error::new(ErrorKind::NotFound, message).with_path(argument));
        }
        found.retain(self.wanted);
        let out = &self.options.out;
        let found = dataset::in_place_of(found, (argument, folder), out, &mut self.stores)?;
        if found.iter().any(Part::is_dataset) {
            return Ok(found);
        }
        let pattern = glob.map(|(_, pattern)| pattern);
        let found = companions::without(found, pattern);
        splits::check(argument, pattern, &found)?;
        companions::check_mixture(argument, pattern, &found)?;
        Ok(found)
    }

    /// `None` if no file has exactly this name.
    fn one_file(&mut self, argument: &str) -> Result<Option<Part>> {
        let (folder, name) = split(argument);
        let location = Location::parse(argument);
        let found = match location {
            _ if argument == STANDARD_INPUT => return self.stream(argument).map(Some),
            Location::Url { .. } if location.key().is_none() || name.is_empty() => return Ok(None),
            Location::Url { .. } => {
                block_on(self.stores.get(folder)?.size(name)).map(|size| (size, None))
            }
            // A store would open the file, which for a pipe waits for a writer.
            Location::Path(_) => {
                match shardmill_store::inspect(argument, self.stores.timeout, |path| {
                    Ok(fs::metadata(path))
                })? {
                    Ok(info) if info.is_dir() => return Ok(None),
                    Ok(info) if info.is_file() => Ok((info.len(), info.modified().ok())),
                    Ok(_) => return self.stream(argument).map(Some),
                    Err(error) => Err(broken_link(argument)
                        .unwrap_or_else(|| Error::io("open", argument, &error))),
                }
            }
        };
        found
            .optional()?
            .map(|(size, modified)| self.file(folder, name, size, modified))
            .transpose()
    }

    /// The files in `folder` that match, but for hidden ones and those of the output.
    fn list(&mut self, folder: &str, pattern: Option<&str>) -> Result<Vec<Part>> {
        let glob = pattern.map(Glob::new).transpose()?;
        let hidden = |path: &str| path.split('/').any(|part| part.starts_with('.'));
        let wants_hidden = pattern.is_some_and(hidden);
        let output = resolve(&self.options.out);
        let output = output.strip_prefix(&resolve(folder));
        // A dataset's own files are under these two folders, or in one for each value of a split.
        let names = if self.options.split_by.is_some() { [""; 2] } else { ["data/", "log/"] };
        let ours = output.map(|output| names.map(|name| format!("{output}{name}")));
        let ours = ours.filter(|_| output != Some(""));
        let descends = pattern.is_some_and(|pattern| pattern.contains('/'));
        let store = self.stores.get(folder)?;
        let files = match &glob {
            Some(glob) => glob.candidates(&*store, wants_hidden)?,
            None => block_on(store.list(""))?,
        };
        let mut inputs = Vec::new();
        let mut passed = Vec::new();
        for file in files {
            if (hidden(&file.path) && !wants_hidden)
                || ours.iter().flatten().any(|ours| file.path.starts_with(ours))
            {
                continue;
            }
            let name = (file.size == 0).then(|| format!("{folder}{}", file.path));
            match (
                glob.as_ref().is_none_or(|glob| glob.matches(&file.path)),
                name.as_deref().and_then(broken_link),
            ) {
                (true, None) => {
                    inputs.push(self.file(folder, &file.path, file.size, Some(file.modified))?);
                }
                (true, Some(error)) => return Err(error),
                (false, Some(_)) if descends => passed.extend(name),
                (false, _) => {}
            }
        }
        warn("broken links, which may stand for folders with matching files", passed);
        Ok(inputs)
    }

    fn file(
        &self,
        folder: &str,
        path: &str,
        size: u64,
        modified: Option<SystemTime>,
    ) -> Result<Part> {
        let name = format!("{folder}{path}");
        let format = self.options.format.map_or_else(|| format_of(&name), Ok)?;
        let age = modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let date = age.and_then(|age| NonZero::new(age.as_nanos() as u64));
        Ok(Part { name: name.into(), size, date, format, span: Span::Whole, folder: folder.len() })
    }

    /// A stream whose name says nothing is far more often JSON than one text.
    fn stream(&self, name: &str) -> Result<Part> {
        let file = self.file("", name, 0, None)?;
        let unnamed = self.options.format.is_none() && !split(name).1.contains('.');
        let format = if unnamed { Format::Json } else { file.format };
        Ok(Part { format, span: Span::Stream, ..file })
    }
}

/// The error for a link that leads nowhere, if `name` is one.
fn broken_link(name: &str) -> Option<Error> {
    let target = fs::read_link(name).ok()?;
    matches!(Path::new(name).try_exists(), Ok(false)).then(|| {
        Error::invalid(format!(
            "{name} is a link to {}, which does not exist; fix or remove the link",
            target.display()
        ))
    })
}

/// One spelling for each folder that exists, with a slash at its end.
pub(super) fn resolve(location: &str) -> String {
    let location = Location::parse(location).local_path().unwrap_or(location);
    let full = fs::canonicalize(if location.is_empty() { "." } else { location });
    let full = full.map_or_else(|_| location.into(), |full| full.to_string_lossy().into_owned());
    format!("{}/", full.trim_end_matches('/'))
}

pub(super) fn format_of(location: &str) -> Result<Format> {
    let name = split(location).1.to_ascii_lowercase();
    let mut extensions = name.rsplit('.').take(name.matches('.').count());
    match extensions.find(|last| !unpack::EXTENSIONS.contains(last)) {
        Some("jsonl" | "ndjson" | "jsonlines" | "json") => Ok(Format::Json),
        Some("parquet" | "parq" | "pq") => Ok(Format::Parquet),
        Some("arrow" | "arrows" | "feather") => Ok(Format::Arrow),
        Some("csv") => Ok(Format::Csv),
        Some("tsv") => Ok(Format::Tsv),
        // The records of the last two say what they are, and the reader refuses them.
        Some("wet" | "warc" | "wat") => Ok(Format::Wet),
        Some(kind @ ("lz4" | "zip" | "tar" | "tgz")) => {
            Err(Error::invalid(format!("{location}: .{kind} files cannot be read"))
                .with_hint("unpack it first, or give {format=text} to take it as plain text"))
        }
        _ => Ok(Format::Text),
    }
}
