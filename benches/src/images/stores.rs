//! The stores that hosts share: SeaweedFS on loopback, and a directory.

use std::time::Duration;

use anyhow::Result;
use dsec_remote::{Bucket, Object};
use tempfile::TempDir;

use super::servers::{Proxy, SeaweedFs};
use crate::host;

const PATIENCE: Duration = Duration::from_secs(30);

/// Where a store keeps its records of what was read from each layer.
const RECORDS: &str = "notes";

pub struct Store {
    pub url: String,
    /// What a daemon needs in its environment.
    pub variables: Vec<(String, String)>,
    /// This goes round the proxy, so that only daemons' bytes are counted.
    bucket: Bucket,
    backing: Backing,
}

enum Backing {
    S3 { proxy: Proxy, _server: SeaweedFs },
    Directory { _directory: TempDir },
}

impl Store {
    pub fn s3() -> Result<Self> {
        let server = SeaweedFs::start();
        let proxy = Proxy::to(server.port());
        let url = |port| format!("s3://dsec-bench?endpoint=http://127.0.0.1:{port}");
        let variables = server.env().map(|(name, it)| (name.to_owned(), it.to_owned())).to_vec();
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.clone());
        let bucket = Bucket::open_with(&url(server.port()), PATIENCE, &variable)?;
        bucket.create()?;
        let url = url(proxy.port());
        Ok(Self { url, variables, bucket, backing: Backing::S3 { proxy, _server: server } })
    }

    pub fn directory() -> Result<Self> {
        let directory = host::directory_on_disk()?;
        let url = directory.path().display().to_string();
        let (bucket, variables) = (Bucket::open(&url, PATIENCE)?, Vec::new());
        Ok(Self { url, variables, bucket, backing: Backing::Directory { _directory: directory } })
    }

    /// All that it has sent to daemons, with the headers. A directory has no wire to count on.
    pub fn bytes_sent(&self) -> u64 {
        match &self.backing {
            Backing::S3 { proxy, .. } => proxy.bytes_down(),
            Backing::Directory { .. } => 0,
        }
    }

    pub fn records(&self) -> Result<Vec<Object>> {
        Ok(self.bucket.list(RECORDS)?)
    }

    /// Makes each image's next run its first ever.
    pub fn forget_reads(&self) -> Result<()> {
        self.records()?.iter().try_for_each(|record| Ok(self.bucket.delete(&record.key)?))
    }
}
