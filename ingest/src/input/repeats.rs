//! Reading each file once, however many names, links and compressed forms it has.

use std::{
    collections::{HashMap, HashSet},
    fs,
    io::Read,
    os::unix::fs::MetadataExt,
};

use shardmill_store::{Error, Location, Result, inspect};

use super::{
    Part, Source, Stores,
    companions::warn,
    find::{resolve, split},
    unpack::{self, named_as_archive},
};

/// Two forms of a file that agree for this long and then differ are versions of one file.
const SHARED_BYTES: u64 = 4096;
const BLOCK_BYTES: u64 = 1 << 20;

/// Keeps the first of the inputs that are one file.
pub(super) fn without(inputs: Vec<Part>, stores: &mut Stores) -> Result<Vec<Part>> {
    let linked = linked(&inputs, stores.timeout)?;
    let mut folders = HashMap::new();
    let mut numbers = HashMap::new();
    let mut names = HashMap::new();
    let mut forms = HashMap::<_, Vec<usize>>::new();
    // For each input that is left out, the one that it repeats.
    let mut repeats = Vec::new();
    let mut has_warned = false;
    for (number, input) in inputs.iter().enumerate() {
        let (folder, file) = split(&input.name);
        let folder = *folders.entry(folder).or_insert_with(|| {
            let next = numbers.len();
            *numbers.entry(resolve(folder)).or_insert(next)
        });
        let named = *names.entry((folder, file)).or_insert(number);
        let mut first = linked.get(&number).copied().or((named < number).then_some(named));
        if first.is_none() && !input.is_stream() && !input.is_dataset() {
            let stem = file.rsplit_once('.').filter(|_| named_as_archive(file)).map(|(it, _)| it);
            let forms = forms.entry((folder, stem.unwrap_or(file))).or_default();
            for &form in forms.iter() {
                if input.size > 64 * BLOCK_BYTES && !std::mem::replace(&mut has_warned, true) {
                    log::warn!(
                        "comparing {} with {}, and any other such pairs; to save that time, give \
                         a glob that matches one form alone",
                        input.name,
                        inputs[form].name
                    );
                }
                if first.is_none() && has_same_content(&inputs[form], input, stores)? {
                    first = Some(form);
                }
            }
            forms.extend(first.is_none().then_some(number));
        }
        repeats.extend(first.map(|first| (number, first)));
    }
    let pair = |&(number, first): &(usize, usize)| {
        format!("{} after {}", inputs[number].name, inputs[first].name)
    };
    warn("left out, as each repeats an earlier input", repeats.iter().map(pair));
    let repeats: HashSet<_> = repeats.into_iter().map(|(number, _)| number).collect();
    let kept = inputs.into_iter().enumerate().filter(|(number, _)| !repeats.contains(number));
    Ok(kept.map(|(_, input)| input).collect())
}

/// For each input that is a link to an earlier one, or has the same target, that one's number.
fn linked(inputs: &[Part], timeout: Option<f64>) -> Result<HashMap<usize, usize>> {
    let mut alike = HashMap::new();
    let mut files = HashMap::new();
    let mut linked = HashMap::new();
    let local = || {
        let inputs = inputs.iter().enumerate();
        inputs.filter(|(_, input)| input.size > 0 && Location::parse(&input.name).is_local())
    };
    local().for_each(|(_, input)| *alike.entry((input.size, input.date)).or_insert(0) += 1);
    // Only files of the same size and date can be one, which spares most a call to the filesystem.
    for (number, input) in local().filter(|(_, input)| alike[&(input.size, input.date)] > 1) {
        let inode = inspect(&input.name, timeout, |path| {
            fs::metadata(path).map(|it| (it.dev(), it.ino()))
        })?;
        let first = *files.entry((inode, input.size, input.date)).or_insert(number);
        linked.extend((first < number).then_some((number, first)));
    }
    Ok(linked)
}

/// Whether two files are the same once they are decompressed. A name does not prove that.
fn has_same_content(first: &Part, second: &Part, stores: &mut Stores) -> Result<bool> {
    let mut open = |part: &Part| {
        let source = Source::stored(part.clone(), stores.get(part.folder())?);
        Ok((unpack::bytes(&source)?, source))
    };
    let (mut files, mut shared): ([_; 2], _) = ([open(first)?, open(second)?], 0);
    loop {
        let [ours, theirs] = files.each_mut().map(|(data, source)| {
            let mut block = Vec::new();
            let read = data.take(BLOCK_BYTES).read_to_end(&mut block);
            read.map(|_| block).map_err(|error| unpack::unreadable(source, &error))
        });
        let (ours, theirs) = (ours?, theirs?);
        if ours == theirs && !ours.is_empty() {
            shared += ours.len() as u64;
            continue;
        }
        let more = ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
        shared += more as u64;
        let one_has_ended = shared > 0 && more == ours.len().min(theirs.len());
        if ours == theirs || !(one_has_ended || shared >= SHARED_BYTES) {
            return Ok(ours == theirs);
        }
        return Err(Error::invalid(format!(
            "{} and {} have the same first {shared} bytes and then differ, so one is a cut or \
             changed copy of the other; give only the right one, or remove the other",
            first.name, second.name
        )));
    }
}
