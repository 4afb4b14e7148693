//! A file written in whole, aligned blocks, which a local disk takes past the page cache.

use shardmill_store::{Buffer, FileRef, FileWriter, Pool, Result, Store};

const BLOCK_BYTES: usize = 2 << 20;

pub(crate) struct Blocks {
    file: FileWriter,
    /// The block that is being filled, and how much it holds.
    block: Option<Buffer>,
    filled: usize,
    direct: bool,
}

impl Blocks {
    pub(crate) async fn open(store: &dyn Store, path: &str) -> Result<Self> {
        let direct = std::env::var_os("SHARDMILL_TRY_DIRECT").is_some();
        let file =
            FileWriter::open(store, path, if direct { BLOCK_BYTES as u64 } else { 0 }).await?;
        Ok(Self { file, block: None, filled: 0, direct })
    }

    pub(crate) fn size(&self) -> u64 {
        self.file.size() + self.filled as u64
    }

    pub(crate) async fn append(&mut self, data: Vec<u8>) -> Result<()> {
        if !self.direct {
            return self.file.append(data.into()).await;
        }
        let mut rest = &data[..];
        while !rest.is_empty() {
            let mut block =
                self.block.take().map_or_else(|| Pool::shared().take(BLOCK_BYTES), Ok)?;
            let (now, later) = rest.split_at(rest.len().min(BLOCK_BYTES - self.filled));
            block[self.filled..][..now.len()].copy_from_slice(now);
            (self.filled, rest) = ((self.filled + now.len()) % BLOCK_BYTES, later);
            match self.filled {
                0 => self.file.append(block.freeze()).await?,
                _ => self.block = Some(block),
            }
        }
        Ok(())
    }

    pub(crate) async fn finish(mut self) -> Result<FileRef> {
        if let Some(block) = self.block {
            self.file.append(block.freeze().slice(..self.filled)).await?;
        }
        self.file.finish().await
    }
}
