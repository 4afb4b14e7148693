//! Asking again, since one bad answer proves nothing about a file.

use std::time::Duration;

use tokio::time::sleep;

use crate::{
    ErrorKind, Result,
    guard::{Terms, Warnings},
    runtime::PerProcess,
};

/// A bucket or an NFS mount may deny for a moment that a file exists.
const PAUSES: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(250)];

/// Runs `read` again if it finds damage, since one bad transfer proves nothing about the file.
pub async fn twice<T, F: Future<Output = Result<T>>>(read: impl Fn() -> F) -> Result<T> {
    match read().await {
        Err(error) if error.kind() == ErrorKind::Damaged => reread(&error, read()).await,
        result => result,
    }
}

/// Runs `read` as the repeat of one that found `damage`: it is counted, it goes past the page
/// cache, and if it succeeds there is a warning.
pub async fn reread<T>(damage: &crate::Error, read: impl Future<Output = Result<T>>) -> Result<T> {
    static WARNINGS: PerProcess<Warnings> = PerProcess::new();
    let value = afresh(read).await?;
    WARNINGS.get(Warnings::default).warn(|| {
        let damage = damage.to_string();
        let finding = damage.split("; ").next().unwrap_or_default();
        format!("a read was wrong, and right when repeated; it had said that {finding}")
    });
    Ok(value)
}

async fn afresh<T>(read: impl Future<Output = T>) -> T {
    Terms { reread: true, ..Terms::default() }.apply(read).await
}

/// Runs `ask`, which is about a file that should be there, a few times until it is.
pub(crate) async fn until_found<T, F>(ask: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut result = ask().await;
    // A caller that is repeating itself has been through these pauses.
    for pause in PAUSES.into_iter().filter(|_| !Terms::current().reread) {
        if !matches!(&result, Err(error) if error.kind() == ErrorKind::NotFound) {
            break;
        }
        sleep(pause).await;
        result = afresh(ask()).await;
    }
    result
}
