//! The task of a dry run: the start of some parts of the input to shards, on one thread.

use shardmill_store::{Hash, Result};

use super::{
    Receipt, Stamp, Workspace,
    output::{TaskOutput, Tokenized},
    tokenize,
};
use crate::{
    OnError,
    input::{Part, Reader, Span},
    pipeline::{End, TaskDigest},
    threads::stopped,
    tokenizer::Tokenizer,
};

/// Tokenizes `parts`, and stops after `limit` stored bytes. Gives the bytes that it has read too.
pub(crate) fn run(
    workspace: &Workspace,
    tokenizer: &Tokenizer,
    mut parts: Vec<Part>,
    limit: u64,
) -> Result<(Receipt, u64)> {
    let options = &workspace.context.options;
    let name = tokenize::name(workspace, &parts);
    let selection = workspace.context.selection()?;
    let wanted = options.wanted_fields();
    // Counting the lines before a range would read all that lies before it.
    let mut unnumbered = None;
    if let Some(Part { span: Span::Lines { bytes, row: row @ None }, .. }) = parts.first_mut() {
        (*row, unnumbered) = (Some(2), Some(bytes.start));
    }
    let mut output = TaskOutput::new(workspace)?;
    let mut end = None;
    let read = Reader::new(options).read(&parts, &mut |chunk, position| {
        if end.is_some() {
            return Ok(());
        }
        let chunk = Tokenized::of(chunk, tokenizer, &wanted, &selection, &workspace.context);
        if let Some(bad) = chunk.rejected.first().filter(|_| options.on_error == OnError::Fail) {
            let place = unnumbered.map(|byte| format!("{}, a line after byte {byte}", bad.file));
            let error = bad.fault.clone().at(place.unwrap_or_else(|| bad.place()));
            return Err(error.with_path(&bad.file));
        }
        output.add(chunk)?;
        end = (position >= limit).then_some(position);
        end.map_or(Ok(()), |_| Err(stopped(())))
    });
    let bytes = end.map_or_else(|| read.map(|_| tokenize::bytes(&parts)), Ok)?;
    let end = End::Task(TaskDigest { hash: Hash::default(), rows: None });
    Ok((output.finish(name, Stamp::of(&parts), end, Vec::new())?, bytes))
}
