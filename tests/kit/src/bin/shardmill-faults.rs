//! The faulty mount or proxy as a process, for tests and benchmarks in other languages.
//!
//! Each line on stdin is a JSON object of faults to change, and is answered with the counters.
//! The process unmounts and ends at an empty line, at the end of stdin, on a signal to stop, and
//! when its parent dies.

use std::{
    io, os::unix::process::parent_id, path::Path, process::ExitCode, sync::mpsc, thread,
    time::Duration,
};

use serde_json::{Map, Value, json};
use shardmill_testkit::{Faults, Link, Mount, Proxy};

const USAGE: &str = "usage: shardmill-faults mount BACKING PATH | proxy SERVER_PORT";

fn main() -> ExitCode {
    let lines = lines();
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let served = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["mount", backing, path] => {
            Mount::new(backing.as_ref(), Path::new(path), Faults::default())
                .map(|mount| serve(mount.link(), json!({"path": path}), lines))
        }
        ["proxy", port] if let Ok(port) = port.parse() => Proxy::start(port, Faults::default())
            .map(|proxy| serve(proxy.link(), json!({"endpoint": proxy.endpoint()}), lines)),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = served {
        println!("{}", json!({"error": error.to_string()}));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// The lines of stdin, with an empty one for each reason to stop.
fn lines() -> mpsc::Receiver<String> {
    let (send, lines) = mpsc::channel();
    let (on_signal, on_orphaned, parent) = (send.clone(), send.clone(), parent_id());
    // SAFETY: zeros are a valid `sigset_t`, and the calls write only into their arguments. No
    // other thread has started, so all of them inherit the mask.
    unsafe {
        let mut signals: libc::sigset_t = std::mem::zeroed();
        for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
            libc::sigaddset(&mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        thread::spawn(move || {
            libc::sigwait(&signals, &mut 0);
            on_signal.send(String::new())
        });
    }
    // The parent's forked workers can outlive it and hold stdin open.
    thread::spawn(move || {
        while parent_id() == parent {
            thread::sleep(Duration::from_millis(500));
        }
        on_orphaned.send(String::new())
    });
    thread::spawn(move || {
        let lines = io::stdin().lines().map_while(Result::ok);
        lines.chain([String::new()]).try_for_each(|line| send.send(line))
    });
    lines
}

fn serve(link: &Link, ready: Value, lines: mpsc::Receiver<String>) {
    println!("{ready}");
    for line in lines.iter().take_while(|line| !line.is_empty()) {
        match link.change(|faults| merge(faults, &line)) {
            Ok(()) => println!("{}", json!(link.counters())),
            Err(error) => println!("{}", json!({"error": error.to_string()})),
        }
    }
}

fn merge(faults: &mut Faults, line: &str) -> serde_json::Result<()> {
    let mut all = json!(faults);
    for (name, value) in serde_json::from_str::<Map<_, _>>(line)? {
        all[name] = value;
    }
    *faults = serde_json::from_value(all)?;
    Ok(())
}
