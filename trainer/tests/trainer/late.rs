//! Ranks whose devices run behind their hosts, each by another number of steps.

use crate::fake::{Bench, Quirks};

fn lagging() -> Quirks {
    Quirks { lags: vec![0, 3], ..Quirks::default() }
}

#[test]
fn late_figures_are_the_same_and_are_waited_for_only_to_save() {
    let (late, prompt) = (Bench::new(), Bench::new());
    let records = late.run_on(2, lagging());
    assert_eq!(records[0].losses(), prompt.run_on(2, Quirks::default())[0].losses());
    assert_eq!((&records[0].waited, &records[1].waited), (&vec![], &vec![1, 5, 10, 12]));
    assert_eq!(late.saved_steps(), [5, 10, 12]);
}

#[test]
fn no_step_is_saved_after_a_nan_that_has_yet_to_arrive() {
    for step in 6..=12 {
        let bench = Bench::new();
        for record in bench.run_on(2, Quirks { diverges_at: Some(step), ..lagging() }) {
            assert!(record.message().contains(&format!("step {step} has diverged")));
        }
        assert_eq!(bench.saved_steps(), if step > 10 { &[5, 10][..] } else { &[5] });
    }
}
