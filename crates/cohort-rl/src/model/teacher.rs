//! The model that is distilled. It only scores what the student wrote, and so needs no cache and no optimiser.

use cohort_engine::{Engine, GroupTokens, MemoryPlan, Workload};

use super::Model;
use crate::settings::{Init, Lora, Settings, WarmStart};
use crate::support::console::tell;
use crate::support::error::{Error, Result};

/// Before its weights load.
pub struct Teacher {
    model: Model,
    /// The run's, with the teacher as their model.
    settings: Settings,
    pub plan: MemoryPlan,
}

impl Teacher {
    /// `None` unless the algorithm has one. It must be able to read the `student`'s rows of up to `longest_row` tokens.
    pub fn open(settings: &Settings, student: &Model, longest_row: usize) -> Result<Option<Self>> {
        let Some(name) = settings.teacher.as_ref().filter(|_| settings.algorithm.needs_teacher()) else {
            return Ok(None);
        };
        let of_teacher = |cause: Error| match cause {
            Error::Input(cause) => Error::input(format!("teacher={name}: {cause}")),
            other => other,
        };
        let has_long_rope = settings.long_rope;
        let settings = as_model(settings, name);
        let mut model = Model::open(&settings, &student.device.team).map_err(of_teacher)?;
        if has_long_rope || longest_row > model.config.context() {
            model.config.lengthen_rope()?;
        }
        check_reads_as(&model, student).map_err(of_teacher)?;
        let plan = model.plan(&Workload::Inference { longest_row, sequences: 1 }).map_err(of_teacher)?;
        Ok(Some(Self { model: Model { named_by: "teacher", ..model }, settings, plan }))
    }

    /// Spends some of the `spare_bytes` on reading a group's prompt only once, and gives what is left of them.
    pub fn stretch(&mut self, group: Option<GroupTokens>, spare_bytes: u64) -> u64 {
        let before = self.plan.total_bytes();
        self.plan = self.plan.stretched(&self.model.config, group, spare_bytes);
        spare_bytes - (self.plan.total_bytes() - before)
    }

    pub fn checksum(&self) -> Result<u32> {
        self.model.checksum()
    }

    pub fn load(self) -> Result<Engine> {
        Ok(self.model.load(&self.settings, self.plan)?.0)
    }
}

/// Without the settings that describe the student.
fn as_model(settings: &Settings, teacher: &str) -> Settings {
    Settings {
        model: teacher.to_owned(),
        init: Init::Pretrained,
        long_rope: false,
        teacher: None,
        chat_template: None,
        lora: Lora { rank: None, alpha: None, targets: None, adapter: None },
        warm_start: WarmStart { data: None, steps: None, lr: None },
        ..settings.clone()
    }
}

fn check_reads_as(teacher: &Model, student: &Model) -> Result<()> {
    if let Some(difference) = teacher.tokenizer.difference_from(&student.tokenizer) {
        return Err(Error::input(format!(
            "it has another tokenizer than the model: {difference}. Choose a teacher with the same tokens, or have \
             this one write replies with `cohort generate` and learn those with algorithm=sft"
        )));
    }
    if !teacher.tokenizer.prompts_like(&student.tokenizer) {
        tell(
            "warning: the teacher's chat template differs from the model's, and it will read prompts as the model's \
             writes them. chat_template=TEACHER gives both the teacher's.",
        );
    }
    Ok(())
}
