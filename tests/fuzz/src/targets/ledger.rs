//! A run's ledger.

use serde_json::{Value, json};
use shardmill_trainer::{Report, blame, status};

use crate::{
    Sample, Target,
    edit::walk,
    files::{Files, Scratch, in_tests},
};

pub(crate) fn ledger() -> Target {
    let (scratch, mut files) = (Scratch::new(), Files::golden("run"));
    files.0.retain(|path, _| path.starts_with("ledger/"));
    let jobs = files.paths("job.json");
    for path in &jobs {
        let mut job = files.body(path);
        walk(&mut job, &mut |value| {
            if let Some((_, name)) = value["location"].as_str().and_then(|it| it.rsplit_once('/')) {
                value["location"] = in_tests(&format!("golden/1/{name}")).into();
            }
            true
        });
        files.set_body(path, &job);
    }
    // Each kind of note that the golden run lacks.
    let path = "ledger/000002/00000001-00000002.steps.json";
    let mut segment = files.body(path);
    let time = segment["standing"]["time"].clone();
    let base = json!({"step": 36, "id": "a-1", "from": null, "time": time, "tokens": 400});
    for mut note in [
        json!({"kind": "spike", "step": 33, "loss": 9.0, "usual": 1.0}),
        json!({"kind": "straggler", "step": 33, "rank": 0, "seconds": 0.5}),
        json!({"kind": "validated", "step": 33, "losses": {"a": 1.5}}),
        json!({"kind": "rewound", "base": base, "skip": [37, 38], "position": 0}),
    ] {
        (note["after"], note["time"]) = (22.into(), time.clone());
        segment["notes"].as_array_mut().unwrap().push(note);
    }
    files.set_body(path, &segment);

    let paths = [jobs.clone(), files.paths("000002/0")].concat();
    let seed = Sample::of_documents(files.bodies(&paths));
    let loaders = |sample: &Sample| {
        let loader = |job: &Value| [job["loader"].clone(), job["position"].clone()];
        Vec::from_iter(sample.documents[..2].iter().map(loader))
    };
    let sound = loaders(&seed);
    Target::new(vec![seed], move |sample, how, errors| {
        let run = scratch.fill("run", &files.with_bodies(&paths, &sample.documents));
        errors.note(status(&run));
        let Some(mut report) = errors.note(Report::read(&run)) else { return };
        if how % 2 == 1 {
            report = report.beside(Report::read(&in_tests("golden/1/run")).unwrap());
        }
        report.tables(3);
        serde_json::to_string(&report).unwrap();
        // These two open whatever locations a job names, and a made-up one must not be visited.
        if loaders(sample) == sound {
            match how / 2 % 4 {
                0 => drop(errors.note(report.page())),
                1 => drop(errors.note(blame(&run, 22, None, &[]))),
                _ => {}
            }
        }
    })
}
