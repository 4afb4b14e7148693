//! The examples at the end of each command's `--help`.

use clap::Command;

/// Each belongs to the command that it begins with.
const EXAMPLES: &[&str] = &[
    "ingest corpus/ --tokenizer openai-community/gpt2 --out data/web",
    "ingest s3://bucket/raw --tokenizer tokenizer.json --out s3://bucket/web --dedup near --shuffle",
    "ingest chats.jsonl --messages-field messages --tokenizer models/instruct --out data/chat",
    "data info data/web",
    "data verify s3://bucket/web",
    "data cat data/web --start 1000 --limit 3 --origin",
    "data dropped data/web --rule near_duplicate --limit 5",
    "data import megatron/web_text_document data/web --format megatron --tokenizer tokenizer.json",
    "data export data/web train.bin --format bin",
    "ckpt ls runs/first/checkpoints",
    "ckpt info runs/first/checkpoints@200",
    "ckpt verify s3://bucket/run/checkpoints",
    "ckpt log runs/anneal/checkpoints",
    "ckpt pin runs/first/checkpoints --step 200",
    "ckpt prune runs/first/checkpoints --keep-last 3 --keep-every 10000 --dry-run",
    "ckpt rebuild runs/first/checkpoints",
    "ckpt import dcp/step-500 runs/moved/checkpoints --step 500",
    "ckpt import old/epoch-3.ckpt runs/old/checkpoints",
    "ckpt export runs/first/checkpoints models/first --dtype bfloat16",
    "ckpt export runs/first/checkpoints dcp/first --format dcp",
    "ckpt average runs/first/checkpoints@100 runs/first/checkpoints@200 --out averaged",
    "ckpt diff runs/first/checkpoints@100 runs/first/checkpoints@200",
    "copy data/web s3://bucket/web --limit 100MB",
    "copy runs/first/checkpoints@latest s3://bucket/backup",
    "doctor /mnt/shared --parameters 7B --tokens-per-second 2M",
    "train --data data/web --model tiny --run-dir runs/first --steps 200",
    "train --config run.toml --run-dir s3://bucket/run --save-minutes auto --time-limit 3h50m",
    "status runs/first",
    "report runs/first --html first.html",
    "report runs/first runs/second",
    "blame runs/first --step 120 --limit 5",
    "replay runs/first --step 120",
    "completions bash",
];

/// Adds them to a command, which the words of `path` name, and to those below it.
pub(crate) fn add(command: Command, path: &str) -> Command {
    if command.has_subcommands() {
        return command.mut_subcommands(|below| {
            let path = format!("{path}{} ", below.get_name());
            add(below, &path)
        });
    }
    let own = EXAMPLES.iter().filter(|line| line.starts_with(path));
    command.after_help(own.fold("Examples:".to_owned(), |all, it| all + "\n  shardmill " + it))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_examples(command: &Command) -> bool {
        let own = command.get_after_help().is_some_and(|it| it.to_string().contains("shardmill"));
        own || (command.has_subcommands() && command.get_subcommands().all(has_examples))
    }

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        assert!(has_examples(&crate::command()));
        // One takes the rest of its flags from a file.
        let given = ["", " --data d --model m --steps 1"];
        for line in EXAMPLES {
            let line = format!("shardmill {line}{}", given[usize::from(line.contains("--config"))]);
            crate::command().try_get_matches_from(line.split(' ')).unwrap();
        }
    }
}
