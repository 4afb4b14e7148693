//! The training loop: schedule, resume, saves and timing
