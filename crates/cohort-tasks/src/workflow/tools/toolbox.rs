//! The Python processes that run the tools. All episodes share them, and more are started only when they are slow.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::child::{Attempt, POLL, PythonName, Resident, Timer, Workers};

const SHIM: &str = concat!(include_str!("tool_schema.py"), include_str!("tools_shim.py"));
/// How long a turn waits behind slow ones before it starts another process.
const PATIENCE: Duration = Duration::from_millis(250);
/// A queue of turns that take less than this is over sooner than more processes would have started.
const QUICK: Duration = Duration::from_millis(10);

pub(in crate::workflow) struct Toolbox {
    pub(super) offer: Offer,
    code: Vec<PythonName>,
    workers: Arc<Workers>,
    stock: Mutex<Stock>,
    returned: Condvar,
    /// The tools whose first exception the user has seen.
    have_raised: Mutex<HashSet<String>>,
}

/// What the user's code turned out to be.
#[derive(Clone, Default, Deserialize)]
pub(super) struct Offer {
    pub schemas: Vec<Value>,
    /// The name of its class.
    pub environment: Option<String>,
    pub gives_reward: bool,
}

struct Stock {
    idle: Vec<Resident>,
    /// How many more there may be.
    unmade: usize,
    /// How many loans have been quick.
    quick_loans: usize,
}

/// A process that one episode has to itself, until this is dropped.
pub(super) struct Loan<'a> {
    toolbox: &'a Toolbox,
    process: Option<Resident>,
    since: Instant,
    stop: &'a dyn Fn() -> bool,
}

impl Toolbox {
    /// Starts the first process, which describes the tools.
    pub fn open(code: Vec<PythonName>, workers: Arc<Workers>) -> Attempt<Self> {
        let mut toolbox = Self {
            offer: Offer::default(),
            code,
            workers,
            stock: Mutex::new(Stock { idle: Vec::new(), unmade: 1, quick_loans: 0 }),
            returned: Condvar::new(),
            have_raised: Mutex::default(),
        };
        let offer = toolbox.lend(Duration::ZERO, &|| false)?.request(json!({"do": "describe"}))?;
        toolbox.offer = offer;
        toolbox.stock().unmade += toolbox.workers.most_episodes() - 1;
        Ok(toolbox)
    }

    /// Whether each episode keeps a process from its start to its end.
    pub fn has_environment(&self) -> bool {
        self.offer.environment.is_some()
    }

    pub fn gives_reward(&self) -> bool {
        self.offer.gives_reward
    }

    pub(super) fn borrow<'a>(&'a self, stop: &'a dyn Fn() -> bool) -> Attempt<Loan<'a>> {
        self.lend(if self.has_environment() { Duration::ZERO } else { PATIENCE }, stop)
    }

    pub(super) fn is_first_exception_of(&self, tool: &str) -> bool {
        self.have_raised.lock().expect("no holder panics").insert(tool.to_owned())
    }

    fn lend<'a>(&'a self, patience: Duration, stop: &'a dyn Fn() -> bool) -> Attempt<Loan<'a>> {
        let mut timer = Timer::new(patience);
        let mut stock = self.stock();
        let process = loop {
            if let Some(process) = stock.idle.pop() {
                break process;
            }
            if stop() {
                return Err(crate::child::ENDING.into());
            }
            if stock.unmade > 0 && timer.left().is_zero() {
                stock.unmade -= 1;
                break self.workers.resident(SHIM, self.code.clone());
            }
            let quick_loans = stock.quick_loans;
            stock = self.returned.wait_timeout(stock, POLL).expect("no holder panics").0;
            if stock.quick_loans > quick_loans {
                timer = Timer::new(patience);
            }
        };
        drop(stock);
        let mut loan = Loan { toolbox: self, process: Some(process), since: Instant::now(), stop };
        loan.process().start(stop)?;
        Ok(loan)
    }

    fn stock(&self) -> MutexGuard<'_, Stock> {
        self.stock.lock().expect("no holder panics")
    }
}

impl Loan<'_> {
    pub fn request<T: DeserializeOwned>(&mut self, request: Value) -> Attempt<T> {
        let stop = self.stop;
        self.process().request(request, || false, stop)
    }

    fn process(&mut self) -> &mut Resident {
        self.process.as_mut().expect("it is taken only when the loan ends")
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut stock = self.toolbox.stock();
        stock.quick_loans += usize::from(self.since.elapsed() < QUICK);
        match self.process.take().filter(Resident::is_running) {
            Some(process) => stock.idle.push(process),
            None => stock.unmade += 1,
        }
        self.toolbox.returned.notify_one();
    }
}
