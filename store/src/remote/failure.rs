//! What a server's refusal means, in words that hold no credentials.

use std::error::Error as _;

use crate::{Error, ErrorKind, guard::Attempt};

/// The HTTP status behind an error, which `object_store` shows only in its message.
fn status(text: &str) -> Option<u16> {
    let whole = text.split_once("status code: ").and_then(|(_, rest)| rest.get(..3));
    whole.or_else(|| code_in_batch(text))?.parse().ok()
}

/// A delete is sent as a batch of one, whose answer has a status (Azure) or a code (S3) for it.
fn code_in_batch(text: &str) -> Option<&str> {
    text.strip_suffix(')')?.rsplit_once("(code: ").map(|(_, code)| code)
}

/// Whether a read began at or after the end of its file. Not every server says so with a 416.
pub(super) fn is_past_the_end(error: &object_store::Error) -> bool {
    let text = error.to_string();
    status(&text).map_or(text.contains("Wanted range starting at"), |status| status == 416)
}

/// `credentials` says where the user gives them.
pub(super) fn failure(
    verb: &str,
    url: &str,
    credentials: &str,
    error: &object_store::Error,
) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    if let Some(own) = causes.clone().find_map(|cause| cause.downcast_ref::<Error>()) {
        return own.clone().context(format!("cannot {verb} {url}"));
    }
    let text = error.to_string();
    // A server's answer can repeat the access key and the session token, so keep only its code.
    // A file's name comes before the status, and may hold a bracket too.
    let from = text.find("status code: ").unwrap_or(0);
    let (head, body) = text.split_at(text[from..].find('<').map_or(text.len(), |at| from + at));
    let code = body.split_once("Code>").and_then(|(_, rest)| rest.split('<').next());
    let code = code.or_else(|| code_in_batch(head).filter(|_| status(head).is_none()));
    let check = format!("; check {credentials}");
    let (kind, remedy) = match (status(head), code) {
        (_, Some("NoSuchBucket")) => (ErrorKind::Refused, "; create the bucket or check its name"),
        (_, Some("ContainerNotFound")) => {
            (ErrorKind::Refused, "; create the container or check its name")
        }
        (Some(401 | 403), _) | (_, Some("AccessDenied")) => (ErrorKind::Refused, &*check),
        (Some(404), _) if matches!(error, object_store::Error::NotFound { .. }) => {
            (ErrorKind::NotFound, "")
        }
        (None, Some("NoSuchKey")) => (ErrorKind::NotFound, ""),
        // It may come from the server of keys, and then says nothing about the file.
        (Some(404), None) => (ErrorKind::Refused, "; check the endpoint and the credentials"),
        (Some(304 | 412), _) | (_, Some("BlobAlreadyExists")) => (ErrorKind::Exists, ""),
        (_, Some("BlobArchived" | "BlobImmutableDueToPolicy")) => (ErrorKind::Refused, ""),
        // 409 says that another conditional write is under way, and may yet fail.
        (Some(408 | 409 | 429), _) | (_, Some("RequestTimeout" | "IncompleteBody")) => {
            (ErrorKind::Unavailable, "")
        }
        (Some(300..=499 | 501 | 507), _) => (ErrorKind::Refused, ""),
        // Whole phrases, since the message also holds the file's name.
        _ if head.contains("Received redirect") || head.contains("following redirect") => {
            (ErrorKind::Refused, "; set AWS_REGION")
        }
        _ if head.contains("Received non-partial") => {
            (ErrorKind::Refused, "; the server ignores ranges")
        }
        _ if matches!(error, object_store::Error::InvalidPath { .. }) => (ErrorKind::Invalid, ""),
        _ => (ErrorKind::Unavailable, ""),
    };
    // A gateway gives these for a server that it cannot find.
    if status(head).is_some_and(|status| !matches!(status, 502 | 504)) {
        Attempt::answered();
    }
    let cause = match (status(head), code) {
        (Some(status), Some(code)) => format!("HTTP {status} {code}"),
        (Some(status), None) => format!("HTTP {status}"),
        // The last cause is the plain one, such as that the connection was refused.
        _ => match causes.by_ref().last().map(ToString::to_string) {
            Some(root) if !text.contains(&root) => without_queries(&format!("{head}: {root}")),
            _ => without_queries(head),
        },
    };
    Error::new(kind, format!("cannot {verb} {url}: {cause}{remedy}"))
}

/// A URL's query can hold a signature.
pub(super) fn without_queries(text: &str) -> String {
    let words = text.split_whitespace().map(|word| word.split('?').next().unwrap_or_default());
    words.collect::<Vec<_>>().join(" ")
}
