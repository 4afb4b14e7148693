//! Calls that fail, that fail after taking effect, and that never return.

use std::{sync::Arc, thread::sleep, time::Duration};

use shardmill_store::{ErrorKind, Remote};
use shardmill_testkit::{Call, Effect, Faults, Minio, Rule};

use crate::{
    subject::{CHECKPOINTS, DATASET, Subject, TWO_RANKS, bare, folder, guarded},
    sweep::at_every_call,
};

const TAKE_SPACE: &[Call] =
    &[Call::Create, Call::Write, Call::Sync, Call::Close, Call::Link, Call::Rename];
const ALL_BUT_LOOKS: &[Call] =
    &[Call::Read, Call::Create, Call::Write, Call::Sync, Call::Link, Call::Rename, Call::Delete];

fn fail_every_call(effect: Effect, calls: &[Call]) {
    for subject in [CHECKPOINTS, DATASET] {
        for times in [Some(1), None] {
            at_every_call(subject, (effect, calls, times), &Faults::default(), |place| {
                // Retries would only draw out a failure that is for good.
                let store = times.map_or(bare(&place.path), |_| folder(&place.path, 60.0));
                let result = subject.write(&store, 2);
                subject.check(&place.behind, Some(if result.is_ok() { 2 } else { 1 }));
                if let Err(error) = result {
                    assert_ne!(error.kind(), ErrorKind::Damaged, "{error}");
                    place.link.set(Faults::default());
                    subject.write(&folder(&place.path, 60.0), 3).unwrap();
                }
            });
        }
    }
}

#[test]
fn case_1_an_io_error_at_any_call_loses_nothing() {
    fail_every_call(Effect::Eio, &[]);
}

#[test]
fn case_1_a_full_disk_or_quota_at_any_call_loses_nothing() {
    fail_every_call(Effect::Enospc, TAKE_SPACE);
    fail_every_call(Effect::Edquot, &[Call::Create, Call::Write, Call::Close]);
}

#[test]
fn case_1_a_short_write_at_any_call_loses_nothing() {
    fail_every_call(Effect::Short, &[Call::Write]);
}

#[test]
fn case_4_a_link_or_rename_that_reports_failure_is_recognised() {
    let both = &[Call::Link, Call::Rename][..];
    // A shard is a stream that its writer cannot repeat, so there a failed rename fails the write.
    for (subject, calls) in [(CHECKPOINTS, both), (TWO_RANKS, both), (DATASET, &both[..1])] {
        let subject = Subject { keep_last: None, ..subject };
        at_every_call(subject, (Effect::LoseReply, calls, Some(1)), &Faults::default(), |place| {
            subject.write(&folder(&place.path, 60.0), 2).unwrap();
            assert_eq!(subject.shown(&place.behind), [1, 2]);
        });
    }
}

#[test]
fn case_4_a_put_or_a_completed_upload_that_reports_failure_is_recognised() {
    let server = Minio::start();
    let (proxy, variables) = server.proxy();
    let mut prefixes = (0..).map(|number: u32| number.to_string());
    // Files above 16 MiB go up in parts.
    for (small, elements) in [(CHECKPOINTS, 1_100_000), (DATASET, 4_300_000)] {
        let large = Subject { elements, ..small };
        for (subject, call) in [(small, Call::Link), (small, Call::Write), (large, Call::Rename)] {
            for skip in 0.. {
                let (prefix, before) = (prefixes.next().unwrap(), proxy.link().counters().faults);
                let rule = Rule { skip, times: Some(1), ..Rule::new(Effect::LoseReply, &[call]) };
                proxy.link().set(Faults::only(rule));
                let remote =
                    Remote::new(&format!("s3://test/{prefix}"), variables.clone()).unwrap();
                subject.write(&guarded(Arc::new(remote), 60.0), 1).unwrap();
                assert_eq!(subject.shown(&server.store(&prefix)), [1], "{call:?} {skip}");
                let hit = proxy.link().counters().faults > before;
                assert!(hit || skip > 0, "{subject:?} makes no {call:?}");
                if !hit || call == Call::Rename {
                    break;
                }
            }
        }
    }
}

#[test]
fn case_9_a_call_that_hangs_is_abandoned_and_its_late_effect_is_harmless() {
    for subject in [CHECKPOINTS, DATASET] {
        at_every_call(
            subject,
            (Effect::Hang, ALL_BUT_LOOKS, Some(1)),
            &Faults::default(),
            |place| {
                let result = subject.write(&folder(&place.path, 0.5), 2);
                let store = place.behind.clone();
                subject.check(&store, Some(if result.is_ok() { 2 } else { 1 }));
                subject.write(&store, 3).unwrap();
                place.link.set(Faults::default());
                // The abandoned thread goes on, until it has nothing more to ask.
                let mut requests = 0;
                while requests < place.link.counters().requests {
                    requests = place.link.counters().requests;
                    sleep(Duration::from_millis(30));
                }
                assert_eq!(subject.shown(&store).last(), Some(&3));
            },
        );
    }
}
