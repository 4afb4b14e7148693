//! What a store's figures mean for a run, and which settings suit it. No I/O.

use bytesize::ByteSize;
use serde::Serialize;

use super::{Exclusive, Findings};

/// An id of a large vocabulary. Compression about pays for the frames at an extent's ends.
const BYTES_A_TOKEN: f64 = 3.0;
/// A busy neighbour can leave this share of a shared store's speed.
const BAD_DAY: f64 = 0.2;
/// A save that takes longer than this is worth a local disk.
const QUICK_SAVE_SECONDS: f64 = 10.0;
const STALL_SECONDS: f64 = 1.0;

/// The run that a store is to serve.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Workload {
    /// The size of one checkpoint.
    pub checkpoint_bytes: Option<u64>,
    /// The tokens that the run takes in a second.
    pub tokens_per_second: Option<f64>,
}

/// Whether a store delivers a run's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Supply {
    /// Even at a fifth of its speed.
    Ample,
    /// Only while it is about as fast as it was found.
    Tight,
    /// It does not.
    Starved,
}

/// What to expect of a store, and what to set. A figure is `None` where nothing can be said.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// The size of one checkpoint.
    pub checkpoint_bytes: Option<u64>,
    /// From a save until it is durable, beside the loader's reads.
    pub save_seconds: Option<f64>,
    /// Of reading it back.
    pub load_seconds: Option<f64>,
    /// Whether the loader keeps up.
    pub loader: Option<Supply>,
    /// The shortest sensible time between saves.
    pub save_every_seconds: Option<f64>,
    /// Whether to save through a local disk.
    pub local_dir: bool,
    /// Whether to cache the data on one.
    pub cache_dir: bool,
    /// The bytes a second to cap the uploads of all ranks together at.
    pub upload_limit: Option<u64>,
    /// How many checkpoints there is room for, if that is few.
    pub keep_last: Option<u64>,
    /// All of it in plain words.
    pub sentences: Vec<String>,
}

/// Judges a store for a run.
pub fn advise(found: &Findings, run: &Workload) -> Advice {
    let mut advice = Advice::default();
    if found.refusal.is_some() {
        advice.say("Shardmill reads from this store, and refuses to write to it.");
        return advice;
    }
    if found.exclusive_create == Some(Exclusive::Broken) {
        advice.say(
            "Do not commit to this store: it lets two writers create one file, so one commit can \
             replace another.",
        );
    }
    let Some(write) = found.write_bytes_per_second else {
        advice.say("Nothing can be saved here as the store is now.");
        return advice;
    };
    let longest = found.metadata.iter().flat_map(|m| [m.create, m.size, m.list, m.delete]);
    let longest = longest.chain(found.read_latency).map(|tail| tail.max).fold(0.0, f64::max);
    let flaky = longest >= STALL_SECONDS || found.failed_calls > 0 || !found.problems.is_empty();
    if longest >= STALL_SECONDS {
        advice.say(format!("The store stalls: one small call took {}.", span(longest)));
    }
    let need = run.tokens_per_second.map(|tokens| tokens * BYTES_A_TOKEN);
    match (need, found.scattered_read_bytes_per_second) {
        (Some(need), Some(supply)) => advice.on_loading(need, supply),
        (None, _) => {
            advice.say("Give --tokens-per-second to learn whether the loader will starve.")
        }
        _ => {}
    }
    match run.checkpoint_bytes {
        Some(bytes) => advice.on_saving(found, bytes, write, need.unwrap_or(0.0), flaky),
        None => {
            advice.say("Give --parameters or --checkpoint-size to learn how long a save takes.")
        }
    }
    advice.say(if flaky {
        "Set mirrors to a second store: this one was unsteady even in so short a test."
    } else {
        "No test shows whether a provider keeps files. Set mirrors to a store elsewhere."
    });
    advice
}

impl Advice {
    fn say(&mut self, sentence: impl Into<String>) {
        self.sentences.push(sentence.into());
    }

    fn on_loading(&mut self, need: f64, supply: f64) {
        let figures = format!("it needs {}/s, and gets {}/s", size(need), size(supply));
        let (loader, sentence) = if need > supply {
            let share = 100.0 * supply / need;
            let remedy = "Copy the dataset to local disks with `shardmill copy`. cache_dir helps \
                          only with data that is read again.";
            let effect = format!("training runs at {share:.0}% of its speed");
            (Supply::Starved, format!("The loader will starve: {figures}, so {effect}. {remedy}"))
        } else if need > BAD_DAY * supply {
            let remedy = "Set cache_dir to a local disk, so that a node fetches nothing twice.";
            let risk = "A busy neighbour would starve it.";
            (Supply::Tight, format!("The loader just keeps up: {figures}. {risk} {remedy}"))
        } else {
            (Supply::Ample, format!("The loader will not starve: {figures}."))
        };
        (self.loader, self.cache_dir) = (Some(loader), loader != Supply::Ample);
        self.say(sentence);
    }

    fn on_saving(&mut self, found: &Findings, bytes: u64, write: f64, need: f64, flaky: bool) {
        // The loader's reads go first, on what may be the same link.
        let share = found.read_bytes_per_second.map_or(0.0, |read| need / read);
        let rate = write * (1.0 - share).max(BAD_DAY);
        let commit = found.metadata.map_or(0.0, |metadata| 2.0 * metadata.create.p50);
        let save = bytes as f64 / rate + commit;
        self.load_seconds = found.read_bytes_per_second.map(|read| bytes as f64 / read);
        let load = self.load_seconds.map(|load| format!(", and a resume reads for {}", span(load)));
        self.say(format!(
            "A save of {} takes {} from this machine, while training goes on{}.",
            size(bytes as f64),
            span(save),
            load.unwrap_or_default()
        ));
        let every = (2.0 * save / 60.0).ceil() * 60.0;
        self.say(format!(
            "Leave at least {} between saves, so that they keep up at half the speed.",
            span(every)
        ));
        (self.checkpoint_bytes, self.save_seconds) = (Some(bytes), Some(save));
        self.save_every_seconds = Some(every);

        self.local_dir = flaky || save > QUICK_SAVE_SECONDS;
        if self.local_dir {
            self.say(format!(
                "Set local_dir to local disks with {} free between them, so that no save waits for \
                 this store.",
                size(4.0 * bytes as f64)
            ));
        }
        if share > BAD_DAY {
            let limit = write * (1.0 - 2.0 * share).max(BAD_DAY);
            self.upload_limit = Some(limit as u64);
            self.say(format!(
                "If the data is here too, share {}/s among the ranks as upload_limit, which leaves \
                 the loader room and makes a save take {}.",
                size(limit),
                span(bytes as f64 / limit + commit)
            ));
        }
        // The next checkpoint is written before the oldest is pruned.
        match found.free_bytes.map(|free| (free, free / bytes.max(1))) {
            Some((free, 0 | 1)) => self.say(format!(
                "There is not enough room: {} is free, and a run needs two checkpoints' worth.",
                size(free as f64)
            )),
            Some((_, room @ ..100)) => {
                self.keep_last = Some(room - 1);
                self.say(format!("Set keep_last to {} at most, or the store fills up.", room - 1));
            }
            _ => {}
        }
    }
}

/// What keeping a checkpoint of `bytes` from every `interval` seconds does to a store with `free`
/// bytes, in words that follow a run's name.
#[doc(hidden)]
pub fn growth(bytes: u64, interval: f64, free: Option<u64>) -> String {
    let rate = bytes.max(1) as f64 / interval;
    let lasts = free.map_or("its store tells of no limit".into(), |free| {
        format!("the {} that are free last {}", size(free as f64), span(free as f64 / rate))
    });
    format!(
        "keeps every checkpoint, of about {} each, and saves as often as every {}: that is up to \
         {} a day, and {lasts}",
        size(bytes as f64),
        span(interval),
        size(rate * 86_400.0),
    )
}

fn size(bytes: f64) -> String {
    ByteSize(bytes as u64).display().si().to_string()
}

fn span(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.1} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} minutes", seconds / 60.0),
        ..172_800.0 => format!("{:.1} hours", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::Tail;

    fn store(megabytes: f64) -> Findings {
        let rate = Some(megabytes * 1e6);
        Findings {
            write_bytes_per_second: rate,
            read_bytes_per_second: rate,
            scattered_read_bytes_per_second: rate,
            ..Findings::default()
        }
    }

    fn run(parameters: f64, tokens: f64) -> Workload {
        Workload { checkpoint_bytes: Some(12 * parameters as u64), tokens_per_second: Some(tokens) }
    }

    fn says(advice: &Advice, words: &str) -> bool {
        advice.sentences.iter().any(|sentence| sentence.contains(words))
    }

    #[test]
    fn a_save_gets_what_the_loader_leaves() {
        let advice = advise(&store(100.0), &run(7e9, 1e6));
        assert_eq!(advice.save_seconds.map(f64::round), Some(866.0));
        assert_eq!((advice.load_seconds, advice.save_every_seconds), (Some(840.0), Some(1740.0)));
        assert!(says(&advice, "A save of 84.0 GB takes 14 minutes") && advice.local_dir);
        assert_eq!((advice.loader, advice.upload_limit), (Some(Supply::Ample), None));
    }

    #[test]
    fn the_loader_starves_only_below_its_need() {
        let verdict = |megabytes| advise(&store(megabytes), &run(1e8, 10e6));
        let (ample, tight, starved) = (verdict(151.0), verdict(100.0), verdict(15.0));
        assert_eq!((ample.loader, ample.cache_dir), (Some(Supply::Ample), false));
        assert_eq!((tight.loader, tight.cache_dir), (Some(Supply::Tight), true));
        assert_eq!(tight.upload_limit, Some(40_000_000));
        assert!(says(&starved, "will starve") && says(&starved, "50% of its speed"));
    }

    #[test]
    fn a_fast_store_needs_a_local_disk_only_if_it_stalls() {
        let mut found = store(2000.0);
        assert!(!advise(&found, &run(1e8, 1e6)).local_dir);
        found.read_latency = Some(Tail { max: 8.0, ..Tail::default() });
        let advice = advise(&found, &run(1e8, 1e6));
        assert!(advice.local_dir && says(&advice, "stalls") && says(&advice, "unsteady"));
    }

    #[test]
    fn room_is_kept_for_the_checkpoint_being_written() {
        let mut found = store(100.0);
        found.free_bytes = Some(50_000_000_000);
        assert_eq!(advise(&found, &run(1e9, 1e6)).keep_last, Some(3));
        assert!(says(&advise(&found, &run(3e9, 1e6)), "not enough room"));
    }

    #[test]
    fn nothing_is_promised_of_a_store_that_was_not_measured() {
        let advice = advise(&Findings::default(), &run(7e9, 1e6));
        assert_eq!((advice.save_seconds, advice.loader), (None, None));
        assert!(says(&advice, "Nothing can be saved"));
    }
}
