//! `shardmill doctor`: is this storage good enough for my run?

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use clap::Args;
use serde::Serialize;
use shardmill_gpu::{Device, Path, Route};
use shardmill_store::{
    Error, ErrorKind, Result, Store, block_on,
    probe::{Exclusive, Findings, Tail, probe_with},
};
use shardmill_trainer::{Advice, Workload, advise};

use crate::output::{Output, bytes, note, table};

#[derive(Args)]
pub(crate) struct Command {
    /// A folder or a URL; only a new folder in it is written to, and that is removed
    #[arg(value_name = "URL")]
    location: String,
    #[command(flatten)]
    workload: Workload,
    /// The most time to take; a longer test meets more of a store's bad moments
    #[arg(long, value_name = "S", default_value_t = 55)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    #[serde(flatten)]
    found: Findings,
    gpu: Gpu,
    advice: Advice,
}

/// How this store's uncompressed files would reach the first GPU.
#[derive(Serialize)]
struct Gpu {
    device: Option<&'static str>,
    #[serde(flatten)]
    route: Route,
}

impl Gpu {
    fn row(&self) -> [String; 2] {
        let text = match self.device {
            Some(name) => format!("{name}, by {}", self.route),
            None => self.route.reason.clone(),
        };
        ["GPU".into(), text]
    }
}

pub(crate) fn run(command: &Command, output: &Output) -> Result<()> {
    let Command { location, workload, seconds } = command;
    // The location may be named only once it is known to hold no credentials.
    note(&format!(
        "measuring {} for up to {seconds} s",
        shardmill_store::open(location)?.location()
    ));
    let device = Device::get(0);
    let mut route = match &device {
        Ok(_) => Route::new(Path::Pinned, "no direct read was seen to work"),
        Err(error) => Route::new(Path::Plain, error),
    };
    let visit = async |store: &dyn Store, file: &str| {
        if let Ok(device) = &device {
            route = shardmill_gpu::probe(*device, store, file).await;
        }
    };
    let found = block_on(probe_with(location, Duration::from_secs(*seconds), signalled(), visit))?;
    let gpu = Gpu { device: device.ok().map(Device::name), route };
    let ok = found.problems.is_empty()
        && found.left_behind.is_none()
        && found.exclusive_create != Some(Exclusive::Broken);
    let report = Report { ok, gpu, advice: advise(&found, workload), found };
    output.result(&report, || {
        let mut rows = rows(&report.found);
        rows.push(report.gpu.row());
        format!("{}\n\n{}", table(&rows), report.advice.sentences.join("\n"))
    })?;
    if !ok {
        return Err(Error::new(ErrorKind::Unavailable, format!("{location} did not pass")));
    }
    Ok(())
}

/// Ends at the first Ctrl-C or SIGTERM, so that the files can be removed. A second one kills.
async fn signalled() {
    static SIGNALLED: AtomicBool = AtomicBool::new(false);
    extern "C" fn handle(signal: libc::c_int) {
        SIGNALLED.store(true, Relaxed);
        // SAFETY: `signal` may be called in a handler.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores an atomic and calls `signal`, which are async-signal-safe.
        unsafe { libc::signal(signal, handle as extern "C" fn(_) as libc::sighandler_t) };
    }
    while !SIGNALLED.load(Relaxed) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

fn rows(found: &Findings) -> Vec<[String; 2]> {
    let rate = |rate: Option<f64>| rate.map(|rate| format!("{}/s", bytes(rate as u64)));
    let works = |works: bool| if works { "works" } else { "refused, and done without" }.to_owned();
    let tail = |Tail { calls, p50, p99, max, .. }| {
        format!("median {}, 1 in 100 {}, longest {} ({calls} reads)", ms(p50), ms(p99), ms(max))
    };
    let metadata = found.metadata.map(|m| {
        let calls =
            [("create", m.create), ("size", m.size), ("list", m.list), ("delete", m.delete)];
        calls.map(|(name, tail)| format!("{name} {}", ms(tail.p50))).join(", ")
    });
    let exclusive = found.exclusive_create.map(|exclusive| match exclusive {
        Exclusive::Works => "works".into(),
        Exclusive::OneWriter => "no hard links: only one writer is allowed".into(),
        _ => "broken: a race had several winners".into(),
    });
    let figures = [
        ("store", Some(found.location.clone())),
        ("durable writes", rate(found.write_bytes_per_second)),
        ("cold reads", rate(found.read_bytes_per_second)),
        ("scattered reads", rate(found.scattered_read_bytes_per_second)),
        ("read latency", found.read_latency.map(tail)),
        ("metadata", metadata),
        ("free space", found.free_bytes.map(bytes)),
        ("exclusive create", exclusive),
        ("O_DIRECT", found.o_direct.map(works)),
        ("io_uring", found.io_uring.map(works)),
        ("failed calls", (found.failed_calls > 0).then(|| found.failed_calls.to_string())),
        ("may be left", found.left_behind.as_ref().map(|left| format!("{left}, which can go"))),
    ];
    let problems = found.problems.iter().map(|problem| ("problem", Some(problem.clone())));
    let row = |(label, text): (&str, Option<String>)| Some([label.into(), text?]);
    figures.into_iter().chain(problems).filter_map(row).collect()
}

fn ms(seconds: f64) -> String {
    format!("{:.*} ms", if seconds < 0.01 { 2 } else { 0 }, seconds * 1e3)
}
