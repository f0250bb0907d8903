//! All the data of a run as it was read, before the model is opened.

use super::recorder::Fingerprint;
use crate::model::Model;
use crate::ranks::Team;
use crate::rollout::judge::Judge;
use crate::rollout::tasks::{self, ExampleSet, LoadedData, Reading, RunData, TestSet};
use crate::settings::Settings;
use crate::support::error::Result;

pub struct ReadData {
    train: LoadedData,
    warm_start: Option<LoadedData>,
    test: Option<LoadedData>,
    reading: Reading,
}

impl ReadData {
    /// As a run read it `earlier`, if this one goes on from that.
    pub fn read(settings: &Settings, earlier: Option<&Fingerprint>, team: &Team) -> Result<Self> {
        let reading = earlier.map_or(Reading::LATEST, |earlier| earlier.reading);
        let read = || {
            let (train, test) = tasks::read_as(settings, reading)?;
            let supervised = settings.supervised().filter(|_| settings.warm_start.is_wanted());
            let warm_start = supervised
                .map(|supervised| tasks::read_warm_start(settings, &supervised, test.as_ref(), reading));
            Ok(Self { train, warm_start: warm_start.transpose()?, test, reading })
        };
        let mut data = team.leader_first("the data's download", read)?;
        if let Some(earlier) = earlier {
            earlier.pin_tasks(&mut data.train, data.test.as_mut());
        }
        Ok(data)
    }

    /// The data that accuracy is wanted for.
    pub fn graded(&self) -> &LoadedData {
        self.test.as_ref().unwrap_or(&self.train)
    }

    pub fn without_test(self) -> Self {
        Self { test: None, ..self }
    }

    pub fn prepare(self, settings: &Settings, model: &Model, judge: &Judge) -> Result<RunData> {
        let Self { train, warm_start, test, reading } = self;
        let examples_in = warm_start.as_ref().unwrap_or(&train);
        let examples =
            settings.supervised().map(|supervised| ExampleSet::for_training(examples_in, &supervised, model));
        let examples = examples.transpose()?;
        let tasks = (!settings.algorithm.is_supervised())
            .then(|| tasks::prepare_train(train, settings, model, judge));
        let tasks = tasks.transpose()?;
        let test = test.map(|test| TestSet::prepare(test, settings, model, judge)).transpose()?;
        let reading = if tasks.is_some() { reading } else { reading.for_examples() };
        Ok(RunData { tasks, examples, test, reading })
    }
}
