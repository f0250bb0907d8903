//! What the user should know about how text is read. Each note is told once, from whichever thread meets it.

use std::collections::HashSet;
use std::sync::Mutex;

pub(crate) struct Notes {
    tell: Option<fn(&str)>,
    told: Mutex<HashSet<String>>,
}

impl Notes {
    pub(super) fn new(tell: Option<fn(&str)>) -> Self {
        Self { tell, told: Mutex::default() }
    }

    pub fn tell_once(&self, note: &str) {
        if let Some(tell) = self.tell
            && self.told.lock().expect("no holder panics").insert(note.to_owned())
        {
            tell(note);
        }
    }
}
