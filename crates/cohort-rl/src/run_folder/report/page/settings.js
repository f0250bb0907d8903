// The settings that have a value. Those in which runs differ are in the table at the top.

function showSettings() {
  const [first] = page.runs;
  const isSingle = page.runs.length === 1;
  const settingsTable = () => {
    const keys = settingKeys().filter((key) => !page.differing.includes(key));
    return table(
      "settings",
      ["Setting", "Value"],
      keys.map((key) => tableRow([element("code", "", key), settingText(first, key)])),
    );
  };
  const foldersTable = () =>
    table(
      "folders",
      ["Run", "Folder"],
      page.runs.map((run) => tableRow([[swatch(run.family.colour), run.name], run.path])),
    );
  fill(
    find("#settings .content"),
    disclosure(isSingle ? "Every setting that has a value" : "Those that all runs share", () =>
      element("div", "card", settingsTable()),
    ),
    !isSingle && disclosure("The folder of each run", () => element("div", "card", foldersTable())),
  );
}
