//! Files that stand beside a corpus and are no part of it, and inputs that may not be meant.

use std::collections::HashSet;

use super::{
    Part,
    find::{format_of, split},
};
use crate::Format;

/// What publishers, the Hub, `datasets` and Spark put beside a corpus, without extensions.
const COMPANIONS: [&str; 14] = [
    "readme",
    "license",
    "licence",
    "checksums",
    "md5sums",
    "sha1sums",
    "sha256sums",
    "sha512sums",
    "dataset_dict",
    "dataset_info",
    "dataset_infos",
    "_success",
    "_metadata",
    "_common_metadata",
];
/// Of a single file's checksum, and of the pictures in a dataset's card.
const EXTENSIONS: [&str; 9] =
    [".md5", ".sha1", ".sha256", ".sha512", ".png", ".jpg", ".jpeg", ".gif", ".webp"];
/// What `datasets` puts beside its Arrow files: both in `save_to_disk`, and the last in its cache.
const STATES: [&str; 2] = ["state.json", "dataset_info.json"];
const NAMES_SHOWN: usize = 5;

/// A folder's files, less its notes about them if all the others hold records.
pub(super) fn without(mut files: Vec<Part>) -> Vec<Part> {
    let saved: HashSet<String> = {
        let arrows = files.iter().filter(|file| file.name.ends_with(".arrow"));
        let arrows: HashSet<_> = arrows.map(|file| split(&file.name).0).collect();
        let states = files.iter().map(|file| split(&file.name));
        let states =
            states.filter(|(folder, name)| STATES.contains(name) && arrows.contains(folder));
        states.map(|(folder, _)| folder.into()).collect()
    };
    // In a folder of `datasets`, a later `map` or `shuffle` leaves copies of the data.
    let of_datasets = |file: &Part| {
        let (folder, name) = split(&file.name);
        saved.contains(folder) && (STATES.contains(&name) || name.starts_with("cache-"))
    };
    let is_companion = |file: &Part| of_datasets(file) || is_note(file);
    let mut others = files.iter().filter(|file| !is_companion(file)).peekable();
    let all_records = others.peek().is_some() && others.all(|file| file.format != Format::Text);
    let is_left =
        |file: &mut Part| if all_records { is_companion(file) } else { of_datasets(file) };
    let left: Vec<_> = files.extract_if(.., is_left).collect();
    let left = left.iter().filter(|file| !of_datasets(file));
    let left = left.filter(|file| !file.name.ends_with("/dataset_dict.json"));
    warn("left out as notes about the data", left.map(|file| &*file.name));
    files
}

/// Whether a file is named as a note, a checksum or a picture.
pub(super) fn is_note(file: &Part) -> bool {
    let name = split(&file.name).1.to_ascii_lowercase();
    let holds_records =
        || format_of(&name).is_ok_and(|kind| kind != Format::Text && !name.ends_with(".json"));
    EXTENSIONS.iter().any(|extension| name.ends_with(extension))
        || (COMPANIONS.contains(&name.split('.').next().unwrap_or_default()) && !holds_records())
}

/// Of what one folder or glob has given.
pub(super) fn warn_of_mixtures(files: &[Part]) {
    if files.iter().any(|file| file.format != Format::Text) {
        let texts = files.iter().filter(|file| file.format == Format::Text);
        let what = "beside files of records, each of these is taken as one text";
        warn(what, texts.map(|file| &*file.name));
    }
}

/// One warning for all `names`, if there are any.
pub(super) fn warn(what: &str, names: impl IntoIterator<Item: Into<String>>) {
    let mut names = names.into_iter();
    let shown: Vec<String> = names.by_ref().take(NAMES_SHOWN).map(Into::into).collect();
    match names.count() {
        _ if shown.is_empty() => {}
        0 => log::warn!("{what}: {}", shown.join(", ")),
        more => log::warn!("{what}: {} and {more} more", shown.join(", ")),
    }
}
