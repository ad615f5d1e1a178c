//! The tar files of COPY steps, under the hashes that their clients gave them, and the tickets that admit one each.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use cinderbox_sandbox::{Error, format_size};

use crate::fleet::error::{FleetError, Result};
use crate::fleet::records::Shelf;
use crate::{credentials, lock};

const TICKET_LIFE: Duration = Duration::from_secs(3600);
/// The oldest gives way. The SDKs use a ticket at once, or never.
const MAX_TICKETS: usize = 10_000;
/// After its last use.
const LIFE: Duration = Duration::from_secs(24 * 3600);
/// For this long after its last use, a file does not give way to a new one, since a build may be about to read it.
const PROTECTED: Duration = Duration::from_secs(3600);
/// A small file counts for this much, which also bounds their number.
const LEAST_SIZE: u64 = 256 << 10;

pub struct Uploads {
    folder: PathBuf,
    max_bytes: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By their hashes.
    files: BTreeMap<String, Stored>,
    /// The room of those that are arriving.
    reserved: u64,
    /// Oldest first.
    tickets: VecDeque<Ticket>,
}

struct Stored {
    bytes: u64,
    used_at: SystemTime,
}

struct Ticket {
    /// Of its secret.
    fingerprint: String,
    hash: String,
    issued: Instant,
}

/// An upload that is arriving. Nothing is left of it unless it is finished.
pub struct Receiver {
    uploads: Arc<Uploads>,
    hash: String,
    draft: PathBuf,
    file: File,
    room: u64,
}

impl Uploads {
    pub fn open(folder: PathBuf, max_bytes: u64) -> cinderbox_sandbox::Result<Arc<Self>> {
        Shelf::open(folder.clone())?;
        let mut state = State::default();
        for entry in fs::read_dir(&folder).map_err(|error| Error::io("list the uploads", &error))?.flatten() {
            let (hash, facts) = (entry.file_name().to_string_lossy().into_owned(), entry.metadata());
            match facts.and_then(|facts| Ok((facts.len().max(LEAST_SIZE), facts.modified()?))) {
                Ok((bytes, used_at)) if check_hash(&hash).is_ok() => {
                    state.files.insert(hash, Stored { bytes, used_at });
                }
                _ => drop(fs::remove_file(entry.path())),
            }
        }
        Ok(Arc::new(Self { folder, max_bytes, state: Mutex::new(state) }))
    }

    /// The file that was uploaded under `hash`. This counts as a use of it.
    pub fn find(&self, hash: &str) -> Result<Option<PathBuf>> {
        check_hash(hash)?;
        let (mut state, path, now) = (lock(&self.state), self.folder.join(hash), SystemTime::now());
        let Some(stored) = state.files.get_mut(hash) else { return Ok(None) };
        stored.used_at = now;
        Ok(File::open(&path).and_then(|file| file.set_modified(now)).is_ok().then_some(path))
    }

    /// The secret that admits one upload under `hash`.
    pub fn issue_ticket(&self, hash: &str) -> String {
        let (secret, tickets) = (credentials::random::<32>(), &mut lock(&self.state).tickets);
        if tickets.len() == MAX_TICKETS {
            tickets.pop_front();
        }
        let fingerprint = credentials::fingerprint(secret.as_bytes());
        tickets.push_back(Ticket { fingerprint, hash: hash.into(), issued: Instant::now() });
        secret
    }

    /// Whether `secret` is a ticket for `hash`, which it then no longer is.
    pub fn redeem(&self, hash: &str, secret: &str) -> bool {
        let (fingerprint, tickets) = (credentials::fingerprint(secret.as_bytes()), &mut lock(&self.state).tickets);
        let index = tickets.iter().position(|ticket| ticket.fingerprint == fingerprint && ticket.hash == hash);
        index.and_then(|index| tickets.remove(index)).is_some_and(|ticket| ticket.issued.elapsed() < TICKET_LIFE)
    }

    /// Takes room for `bytes`, from the files that were used longest ago if need be.
    pub fn receive(self: &Arc<Self>, hash: &str, bytes: u64) -> Result<Receiver> {
        check_hash(hash)?;
        let (mut state, room) = (lock(&self.state), bytes.max(LEAST_SIZE));
        let full = || {
            let (bytes, cap) = (format_size(bytes), format_size(self.max_bytes));
            FleetError::Full(format!(
                "with {bytes} more, the uploads would exceed this server's --max-build-disk of {cap}"
            ))
        };
        let allowed = self.max_bytes.checked_sub(room).ok_or_else(full)?;
        while state.files.values().map(|file| file.bytes).sum::<u64>() + state.reserved > allowed {
            let oldest =
                state.files.iter().filter(|(_, file)| file.is_older_than(PROTECTED)).min_by_key(|it| it.1.used_at);
            let hash = oldest.ok_or_else(full)?.0.clone();
            state.files.remove(&hash);
            let _ = fs::remove_file(self.folder.join(hash));
        }
        let draft = self.folder.join(format!(".{}", credentials::random::<10>()));
        let file = File::create_new(&draft).map_err(unwritable)?;
        state.reserved += room;
        Ok(Receiver { uploads: Arc::clone(self), hash: hash.into(), draft, file, room })
    }

    pub fn expire(&self) {
        for (hash, _) in lock(&self.state).files.extract_if(.., |_, file| file.is_older_than(LIFE)) {
            let _ = fs::remove_file(self.folder.join(hash));
        }
    }
}

impl Stored {
    fn is_older_than(&self, age: Duration) -> bool {
        self.used_at.elapsed().is_ok_and(|elapsed| elapsed > age)
    }
}

impl Receiver {
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(unwritable)
    }

    /// It takes the place of any file with its hash.
    pub fn finish(self) -> Result<()> {
        self.file.sync_all().map_err(unwritable)?;
        let mut state = lock(&self.uploads.state);
        fs::rename(&self.draft, self.uploads.folder.join(&self.hash)).map_err(unwritable)?;
        state.files.insert(self.hash.clone(), Stored { bytes: self.room, used_at: SystemTime::now() });
        Ok(())
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft);
        lock(&self.uploads.state).reserved -= self.room;
    }
}

/// It becomes a file's name.
fn check_hash(hash: &str) -> Result<()> {
    match hash.len() == 64 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        true => Ok(()),
        false => Err(FleetError::Invalid("the hash of a step's files must be 64 hexadecimal digits".into())),
    }
}

#[allow(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
fn unwritable(error: std::io::Error) -> FleetError {
    Error::io("store the upload", &error).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(digit: char) -> String {
        digit.to_string().repeat(64)
    }

    fn age(uploads: &Uploads, digit: char, by: Duration) {
        lock(&uploads.state).files.get_mut(&hash(digit)).unwrap().used_at -= by + Duration::from_secs(1);
    }

    #[test]
    fn a_ticket_admits_one_upload_of_one_hash_for_an_hour() {
        let folder = tempfile::tempdir().unwrap();
        let uploads = Uploads::open(folder.path().into(), 0).unwrap();
        let [ticket, late] = ['a', 'b'].map(|digit| uploads.issue_ticket(&hash(digit)));
        assert!(!uploads.redeem(&hash('b'), &ticket) && !uploads.redeem(&hash('a'), ""));
        assert!(uploads.redeem(&hash('a'), &ticket) && !uploads.redeem(&hash('a'), &ticket));
        lock(&uploads.state).tickets[0].issued -= TICKET_LIFE;
        assert!(!uploads.redeem(&hash('b'), &late));
    }

    #[test]
    fn uploads_keep_to_their_room_and_leave_nothing_behind() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Uploads::open(folder.path().into(), 2 << 20).unwrap();
        let names = || {
            let mut names: Vec<_> = fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()).collect();
            names.sort();
            names.iter().map(|name| name.to_string_lossy().chars().next().unwrap()).collect::<String>()
        };
        let uploads = open();
        let receive = |digit| uploads.receive(&hash(digit), 1 << 20);
        assert!(uploads.receive("../key", 1).is_err() && uploads.receive(&hash('a'), u64::MAX).is_err());
        receive('a').unwrap().finish().unwrap();
        let unfinished = receive('b').unwrap();
        assert!(matches!(receive('c'), Err(FleetError::Full(_))));
        drop(unfinished);
        receive('c').unwrap().finish().unwrap();
        assert_eq!(names(), "ac");

        age(&uploads, 'c', PROTECTED);
        std::mem::forget(receive('d').unwrap());
        assert_eq!(names(), ".a");
        let uploads = open();
        assert!(uploads.find(&hash('a')).unwrap().is_some() && names() == "a");
        age(&uploads, 'a', LIFE);
        uploads.expire();
        assert!(uploads.find(&hash('a')).unwrap().is_none() && names().is_empty());
    }
}
