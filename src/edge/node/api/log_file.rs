//! Reads a container's log file, in which the runtime starts each line with a time, a stream and a tag.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
};

use k8s_openapi::jiff::Timestamp;

use super::response::CHUNK_BYTES;

/// Runtimes split a line at 16 KiB, unless they are told not to.
const MAX_LINE_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Decoder {
    since: Option<Timestamp>,
    with_timestamps: bool,
    /// The last line was only a part of what the container wrote.
    is_continued: bool,
}

impl Decoder {
    pub fn new(since: Option<Timestamp>, with_timestamps: bool) -> Self {
        Self { since, with_timestamps, is_continued: false }
    }

    /// Appends what the container wrote. A line that is not in the format is skipped, as the kubelet does.
    pub fn decode(&mut self, line: &[u8], out: &mut Vec<u8>) {
        let mut fields = line.strip_suffix(b"\n").unwrap_or(line).splitn(4, |byte| *byte == b' ');
        let (Some(time), Some(b"stdout" | b"stderr"), Some(tags)) = (fields.next(), fields.next(), fields.next())
        else {
            return;
        };
        let is_too_old = |since| str::from_utf8(time).ok().and_then(|time| time.parse().ok()) < Some(since);
        if self.since.is_some_and(is_too_old) {
            return;
        }
        if self.with_timestamps && !self.is_continued {
            out.extend([time, b" "].concat());
        }
        out.extend(fields.next().unwrap_or_default());
        self.is_continued = tags.split(|byte| *byte == b':').next() == Some(b"P");
        if !self.is_continued {
            out.push(b'\n');
        }
    }
}

pub struct LogFile {
    path: PathBuf,
    reader: BufReader<File>,
    /// The start of a line that the runtime is still writing.
    line: Vec<u8>,
    decoder: Decoder,
}

impl LogFile {
    /// With `tail`, only that many lines from the end are read.
    pub fn open(path: PathBuf, tail: Option<u64>, decoder: Decoder) -> io::Result<Self> {
        let mut file = File::open(&path)?;
        if let Some(lines) = tail {
            file.seek(SeekFrom::Start(start_of_tail(&file, lines)?))?;
        }
        Ok(Self { path, reader: BufReader::new(file), line: Vec::new(), decoder })
    }

    /// `None` at the end of the file. Later calls return what has been written since.
    pub fn next_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let (mut chunk, mut read) = (Vec::new(), 0);
        while read < CHUNK_BYTES {
            let room = (MAX_LINE_BYTES - self.line.len()) as u64;
            match self.reader.by_ref().take(room).read_until(b'\n', &mut self.line)? {
                0 => break,
                length => read += length,
            }
            if self.line.ends_with(b"\n") || self.line.len() == MAX_LINE_BYTES {
                self.decoder.decode(&std::mem::take(&mut self.line), &mut chunk);
            }
        }
        Ok((read > 0).then_some(chunk))
    }

    /// Goes on with the new file if the kubelet has rotated this one, and all of this one has been read.
    pub fn follow_rotation(&mut self) -> io::Result<()> {
        if let Ok(current) = File::open(&self.path)
            && current.metadata()?.ino() != self.reader.get_ref().metadata()?.ino()
            && self.reader.fill_buf()?.is_empty()
        {
            self.reader = BufReader::new(current);
        }
        Ok(())
    }
}

fn start_of_tail(file: &File, lines: u64) -> io::Result<u64> {
    let (mut end, mut newlines, mut block) = (file.metadata()?.len(), 0, vec![0; CHUNK_BYTES]);
    while end > 0 {
        let start = end.saturating_sub(CHUNK_BYTES as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        for (offset, _) in block.iter().enumerate().rev().filter(|(_, byte)| **byte == b'\n') {
            if newlines == lines {
                return Ok(start + offset as u64 + 1);
            }
            newlines += 1;
        }
        end = start;
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write};

    use super::*;

    const LOG: &str = "2026-01-01T00:00:01Z stdout F one\n2026-01-01T00:00:02Z stderr P tw\nnot a line\n\
                       2026-01-01T00:00:02Z stderr F o b\n2026-01-01T00:00:03Z stdout F \n";

    fn rest(log: &mut LogFile) -> String {
        String::from_utf8(std::iter::from_fn(|| log.next_chunk().unwrap()).flatten().collect()).unwrap()
    }

    #[test]
    fn options_select_and_shape_the_lines() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, LOG).unwrap();
        for (tail, since, with_timestamps, expected) in [
            (None, "", false, "one\ntwo b\n\n"),
            (Some(0), "", false, ""),
            (Some(2), "", false, "o b\n\n"),
            (Some(99), "2026-01-01T00:00:02Z", true, "2026-01-01T00:00:02Z two b\n2026-01-01T00:00:03Z \n"),
        ] {
            let decoder = Decoder::new(since.parse().ok(), with_timestamps);
            assert_eq!(rest(&mut LogFile::open(file.path().into(), tail, decoder).unwrap()), expected);
        }
    }

    #[test]
    fn a_half_written_line_and_a_rotation_lose_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("0.log");
        let mut first = File::create(&path).unwrap();
        first.write_all(b"t stdout F on").unwrap();
        let mut log = LogFile::open(path.clone(), None, Decoder::default()).unwrap();
        assert_eq!(rest(&mut log), "");
        first.write_all(b"e\n").unwrap();
        fs::rename(&path, folder.path().join("0.log.old")).unwrap();
        fs::write(&path, "t stdout F two\n").unwrap();
        for expected in ["one\n", "two\n"] {
            log.follow_rotation().unwrap();
            assert_eq!(rest(&mut log), expected);
        }
    }
}
