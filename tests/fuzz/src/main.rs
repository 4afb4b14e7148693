//! libFuzzer on the target that `FUZZ_TARGET` names. Without one, it lists them.

#![no_main]

use std::sync::OnceLock;

use shardmill_fuzz::{TARGETS, Target};

static TARGET: OnceLock<Target> = OnceLock::new();

fn choose() {
    let Ok(name) = std::env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|(name, ..)| println!("{name}"));
        std::process::exit(0);
    };
    // Python and Rust's own `main` both ignore this signal, which a write to a closed socket raises.
    // SAFETY: the call takes no pointers, and installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    // libFuzzer's own hook would abort at a panic that the product catches.
    drop(std::panic::take_hook());
    TARGET.get_or_init(|| Target::named(&name));
}

libfuzzer_sys::fuzz_target!(init: choose(), |input: &[u8]| {
    drop(TARGET.get().map(|target| target.fuzz(input)));
});
