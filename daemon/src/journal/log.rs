//! Frames that are only ever appended, in files that copies of the log can share.
//!
//! A position counts bytes from the log's first. Each file is named after the position at which it
//! starts, and ends where the next one does, whatever another log has appended to it since. No file
//! is kept open: a host has thousands of these, and most are idle.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// A frame starts with its body's length and CRC-32.
const HEADER: usize = 8;

/// A copy links the files, but takes its own last one if that is smaller than this. So a long line
/// of copies does not make for many files.
const WORTH_SHARING: u64 = 64 << 10;

#[derive(Clone)]
pub struct Log {
    directory: PathBuf,
    kind: &'static str,
    /// Those of its files. The last may not exist yet.
    starts: Vec<u64>,
    end: u64,
}

pub struct Frame {
    pub position: u64,
    pub body: Vec<u8>,
}

impl Frame {
    pub fn end(&self) -> u64 {
        self.position + (HEADER + self.body.len()) as u64
    }
}

/// What follows the last whole frame.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rest {
    Nothing,
    /// Part of a frame, or zeros: what a crash leaves.
    Torn,
    Damage,
}

impl Log {
    pub fn empty(directory: &Path, kind: &'static str) -> Self {
        Self { directory: directory.to_owned(), kind, starts: vec![0], end: 0 }
    }

    pub fn open(directory: &Path, kind: &'static str) -> io::Result<Self> {
        let (mut log, mut starts) = (Self::empty(directory, kind), Vec::new());
        for entry in fs::read_dir(directory)? {
            let name = entry?.file_name();
            let start = name.to_str().and_then(|name| name.strip_prefix(kind)?.strip_prefix('.'));
            starts.extend(start.and_then(|start| start.parse::<u64>().ok()));
        }
        starts.sort_unstable();
        if let Some(&last) = starts.last() {
            (log.end, log.starts) = (last + log.path(last).metadata()?.len(), starts);
        }
        Ok(log)
    }

    pub fn end(&self) -> u64 {
        self.end
    }

    /// The bytes that it still has, in all and in its last file.
    pub fn sizes(&self) -> (u64, u64) {
        (self.end - self.starts[0], self.end - self.last_start())
    }

    /// Adds a frame of `parts`, and returns its position.
    pub fn append(&mut self, parts: &[&[u8]]) -> io::Result<u64> {
        let mut frame = [&[&[0; HEADER][..]], parts].concat().concat();
        let (header, body) = frame.split_at_mut(HEADER);
        header[..4]
            .copy_from_slice(&u32::try_from(body.len()).map_err(io::Error::other)?.to_le_bytes());
        header[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());

        let (file, offset) = (self.open_last()?, self.end - self.last_start());
        file.write_all_at(&frame, offset).inspect_err(|_| drop(file.set_len(offset)))?;
        self.end += frame.len() as u64;
        Ok(self.end - frame.len() as u64)
    }

    /// Ends its last file, and starts another.
    pub fn roll(&mut self) -> io::Result<()> {
        if self.end > self.last_start() {
            File::create(self.path(self.end))?;
            self.starts.push(self.end);
        }
        Ok(())
    }

    /// Removes its first file, unless that is its last.
    pub fn drop_oldest(&mut self) -> bool {
        let has_older = self.starts.len() > 1;
        if has_older {
            let oldest = self.starts.remove(0);
            let _ = fs::remove_file(self.path(oldest));
        }
        has_older
    }

    /// The first whole frame in `range` whose first `N` bytes are `wanted`.
    pub fn find<const N: usize>(
        &self,
        range: std::ops::Range<u64>,
        mut wanted: impl FnMut(&[u8; N]) -> bool,
    ) -> io::Result<Option<Frame>> {
        for (start, end) in self.files().filter(|(_, end)| *end > range.start) {
            let mut position = range.start.max(start);
            if position >= range.end {
                break;
            }
            let mut file = match File::open(self.path(start)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => BufReader::new(file?),
            };
            file.seek(SeekFrom::Start(position - start))?;
            let (mut header, mut first) = ([0; HEADER], [0; N]);
            while position < range.end.min(end)
                && file.read_exact(&mut header).and_then(|()| file.read_exact(&mut first)).is_ok()
                && let (length, checksum) = parse(&header)
                && length >= N.max(1)
                && position + (HEADER + length) as u64 <= end
            {
                if wanted(&first) {
                    let mut body = vec![0; length];
                    body[..N].copy_from_slice(&first);
                    if file.read_exact(&mut body[N..]).is_err()
                        || crc32fast::hash(&body) != checksum
                    {
                        break;
                    }
                    return Ok(Some(Frame { position, body }));
                }
                file.seek_relative((length - N).try_into().map_err(io::Error::other)?)?;
                position += (HEADER + length) as u64;
            }
        }
        Ok(None)
    }

    /// Passes every whole frame to `visit`, and says the worst of what else there was.
    pub fn scan(&self, mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>) -> io::Result<Rest> {
        let mut worst = if self.starts[0] == 0 { Rest::Nothing } else { Rest::Damage };
        for (start, end) in self.files().filter(|(start, end)| start < end) {
            let mut bytes = Vec::new();
            File::open(self.path(start))?.take(end - start).read_to_end(&mut bytes)?;
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let frame = rest.split_first_chunk().and_then(|(header, rest)| {
                    let (length, checksum) = parse(header);
                    Some((rest.split_at_checked(length)?, checksum))
                });
                let Some(((body, after), checksum)) = frame else { break };
                if body.is_empty() || crc32fast::hash(body) != checksum {
                    if rest.iter().any(|byte| *byte != 0) {
                        worst = Rest::Damage;
                    }
                    break;
                }
                visit(start + (bytes.len() - rest.len()) as u64, body)?;
                rest = after;
            }
            if (bytes.len() as u64) < end - start {
                worst = Rest::Damage;
            } else if !rest.is_empty() {
                worst = worst.max(Rest::Torn);
            }
        }
        Ok(worst)
    }

    /// Gives `directory` a copy of it, which can go on in its own way.
    pub fn copy_to(&self, directory: &Path) -> io::Result<()> {
        let copy = Self::empty(directory, self.kind);
        for (start, end) in self.files() {
            let (from, to, is_last) =
                (self.path(start), copy.path(start), start == self.last_start());
            let duplicate =
                || io::copy(&mut File::open(&from)?.take(end - start), &mut File::create(&to)?);
            let copied = match end - start {
                0 if start == 0 => Ok(()),
                size if is_last && size < WORTH_SHARING => duplicate().map(drop),
                // A file has at most some 65,000 links.
                _ => fs::hard_link(&from, &to).or_else(|_| duplicate().map(drop)).and_then(|()| {
                    is_last.then(|| File::create(copy.path(end))).transpose().map(drop)
                }),
            };
            match copied {
                // It was dropped since this log was cloned.
                Err(error) if error.kind() == io::ErrorKind::NotFound && !is_last => {}
                copied => copied?,
            }
        }
        Ok(())
    }

    /// Makes its files, but not their names, survive a power cut.
    pub fn flush(&self) -> io::Result<()> {
        let mut written = self.files().filter(|(start, end)| start < end);
        written.try_for_each(|(start, _)| match File::open(self.path(start)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            file => file?.sync_data(),
        })
    }

    fn files(&self) -> impl Iterator<Item = (u64, u64)> {
        self.starts.iter().copied().zip(self.starts[1..].iter().copied().chain([self.end]))
    }

    fn last_start(&self) -> u64 {
        self.starts.last().copied().unwrap_or(0)
    }

    fn open_last(&self) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).open(self.path(self.last_start()))
    }

    fn path(&self, start: u64) -> PathBuf {
        self.directory.join(format!("{}.{start}", self.kind))
    }
}

fn parse(&[a, b, c, d, checksum @ ..]: &[u8; HEADER]) -> (usize, u32) {
    (u32::from_le_bytes([a, b, c, d]) as usize, u32::from_le_bytes(checksum))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bodies(directory: &Path) -> (Vec<Vec<u8>>, Rest) {
        let mut bodies = Vec::new();
        let log = Log::open(directory, "test").unwrap();
        let rest = log
            .scan(|_, body| {
                bodies.push(body.to_vec());
                Ok(())
            })
            .unwrap();
        (bodies, rest)
    }

    #[test]
    fn copies_go_on_in_their_own_ways_and_have_few_files() {
        let (root, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let mut logs = vec![(Log::empty(root.path(), "test"), Vec::new())];
        for step in 0..300 {
            let chosen = rng.usize(logs.len().saturating_sub(3)..logs.len());
            let (log, model) = &mut logs[chosen];
            if rng.u8(..3) > 0 {
                model.push(vec![rng.u8(..); rng.usize(1..9000)]);
                log.append(&[model.last().unwrap()]).unwrap();
                continue;
            }
            let directory = root.path().join(step.to_string());
            fs::create_dir(&directory).unwrap();
            log.copy_to(&directory).unwrap();
            let copy = (Log::open(&directory, "test").unwrap(), model.clone());
            logs.push(copy);
        }
        for (log, model) in logs {
            assert!(bodies(&log.directory) == (model, Rest::Nothing));
            assert!(log.starts.len() as u64 <= log.end / WORTH_SHARING + 1);
        }
    }

    #[test]
    fn a_cut_frame_is_torn_and_a_changed_one_is_damage() {
        let directory = tempfile::tempdir().unwrap();
        let mut log = Log::empty(directory.path(), "test");
        let second = [b"one", b"two"].map(|body| log.append(&[body]).unwrap())[1];
        let file = log.open_last().unwrap();
        file.write_all_at(b"T", second + HEADER as u64).unwrap();
        assert_eq!(bodies(directory.path()), (vec![b"one".into()], Rest::Damage));

        file.set_len(log.end - 1).unwrap();
        let mut log = Log::open(directory.path(), "test").unwrap();
        log.roll().and_then(|()| log.append(&[b"six"])).unwrap();
        assert_eq!(bodies(directory.path()), (vec![b"one".into(), b"six".into()], Rest::Torn));
        let found = log.find(second..log.end, |_: &[u8; 1]| true).unwrap();
        assert_eq!(found.unwrap().body, b"six");
    }
}
