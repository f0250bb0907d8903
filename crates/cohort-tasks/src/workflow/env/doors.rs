//! Doors: a walk through three rooms. Each has three doors, and a key that fits one of them.
//! Trying a wrong door ends the game, so a player who ignores the keys wins one game in 27.

use cohort_verify::Reply;
use serde_json::Value;

use super::{Environment, Step};
use crate::child::Attempt;
use crate::episode::Task;

const ROOMS: usize = 3;
const COLOURS: [&str; 12] =
    ["red", "blue", "green", "yellow", "black", "white", "silver", "purple", "brown", "pink", "grey", "gold"];

#[derive(Default)]
pub(super) struct Doors {
    /// Those still ahead, the present one last.
    rooms: Vec<Room>,
    /// Whether only a win pays. Otherwise each room pays its share.
    is_sparse: bool,
}

impl Doors {
    pub fn sparse() -> Self {
        Self { is_sparse: true, ..Self::default() }
    }
}

struct Room {
    doors: [&'static str; 3],
    key: &'static str,
}

impl Room {
    fn random(random: &mut fastrand::Rng) -> Self {
        let mut colours = COLOURS;
        random.shuffle(&mut colours);
        let [first, second, third, ..] = colours;
        Self { doors: [first, second, third], key: colours[random.usize(..3)] }
    }

    fn describe(&self) -> String {
        let Self { doors: [first, second, third], key } = self;
        format!("You find a {key} key. The doors are {first}, {second} and {third}. Which door do you open?")
    }

    /// The one door that `reply` names.
    fn choice(&self, reply: &str) -> Option<&'static str> {
        let is_named = |colour: &&str| {
            reply.split(|c: char| !c.is_alphabetic()).any(|word| word.eq_ignore_ascii_case(colour))
        };
        let mut named = self.doors.into_iter().filter(is_named);
        named.next().filter(|_| named.next().is_none())
    }
}

impl Environment for Doors {
    /// The task alone decides the rooms, so that test tasks are other games than training ones.
    fn reset(&mut self, task: &Task, _: u32, _: &dyn Fn() -> bool) -> Attempt<String> {
        let mut random = fastrand::Rng::with_seed(seed_of(task)?);
        self.rooms = (0..ROOMS).map(|_| Room::random(&mut random)).collect();
        Ok(self.rooms[ROOMS - 1].describe())
    }

    fn step(&mut self, reply: &str, _: &dyn Fn() -> bool) -> Attempt<Step> {
        let room = self.rooms.last().expect("a game that is won is over");
        match room.choice(&Reply::read(reply).answer) {
            None => Ok(Step { observation: room.describe(), invalid: true, ..Step::default() }),
            Some(colour) if colour != room.key => Ok(Step { done: true, ..Step::default() }),
            Some(_) => {
                self.rooms.pop();
                let observation = self.rooms.last().map(Room::describe);
                let is_won = self.rooms.is_empty();
                let observation = observation.unwrap_or_default();
                let reward = if self.is_sparse { f64::from(is_won) } else { 1.0 / ROOMS as f64 };
                Ok(Step { observation, reward, done: is_won, invalid: false, success: Some(is_won) })
            }
        }
    }

    fn check(&mut self, example: &Task) -> Attempt<()> {
        seed_of(example).map(drop)
    }
}

fn seed_of(task: &Task) -> Attempt<u64> {
    let seed =
        task.column("seed").and_then(|seed: &Value| seed.as_u64().or_else(|| seed.as_str()?.parse().ok()));
    seed.ok_or_else(|| {
        "the tasks of `doors` need a whole number as their `seed`; set data.train=builtin:seeds".into()
    })
}
