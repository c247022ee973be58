// What Grafana's own code makes of the dashboards: each figure's text, each variable's value, each link and query.
const { firstValueFrom, of } = require("rxjs");
const { FieldType, createTheme, getDisplayProcessor, formattedValueToString, toDataFrame } = require("@grafana/data");
const { setDataSourceSrv, setRunRequest } = require("@grafana/runtime");
const scenes = require("@grafana/scenes");

function figures(board, samples) {
  const shown = {};
  for (const panel of board.panels.filter((each) => each.fieldConfig)) {
    const columns = (panel.fieldConfig.overrides ?? []).map((each) => [
      `${panel.title}: ${each.matcher.options}`,
      Object.fromEntries(each.properties.map(({ id, value }) => [id, value])),
    ]);
    for (const [title, config] of [[panel.title, panel.fieldConfig.defaults ?? {}], ...columns]) {
      const display = getDisplayProcessor({ field: { type: FieldType.number, config }, theme: createTheme() });
      if (config.unit in samples) shown[title] = [config.unit, formattedValueToString(display(samples[config.unit]))];
    }
  }
  return shown;
}

function variableOf({ type, name, query, regex, multi, includeAll, allValue, current }) {
  const chosen = { name, value: includeAll ? "$__all" : (current?.value ?? "") };
  if (type === "datasource") return new scenes.CustomVariable({ name, query: "prometheus" });
  if (type === "textbox") return new scenes.TextBoxVariable({ name, value: query });
  if (type === "custom") return new scenes.CustomVariable({ ...chosen, query });
  return new scenes.QueryVariable({ ...chosen, query, regex: regex ?? "", isMulti: multi, includeAll, allValue });
}

async function rendered(board, { samples, row }) {
  const variables = board.templating.list.map(variableOf);
  const $timeRange = new scenes.SceneTimeRange({ from: "2030-01-01T00:00:00Z", to: "2030-01-01T06:00:00Z" });
  const $variables = new scenes.SceneVariableSet({ variables });
  const scene = new scenes.EmbeddedScene({ $timeRange, $variables, body: new scenes.SceneCanvasText({ text: "" }) });
  for (const variable of variables.filter((each) => each.validateAndUpdate)) {
    await firstValueFrom(variable.validateAndUpdate());
  }
  const fill = (text, scoped) => scenes.sceneGraph.interpolate(scene, text, scoped);
  const links = {};
  for (const { title, url, includeVars } of board.links) {
    links[title] = fill(url) + (includeVars ? `?${fill("${__all_variables}")}` : "");
  }
  const cell = { __data: { value: { fields: row } }, __value: { value: { raw: row.Id } } };
  const properties = board.panels.flatMap((each) => each.fieldConfig?.overrides ?? []).flatMap((each) => each.properties);
  for (const { title, url } of properties.filter((each) => each.id === "links").flatMap((each) => each.value)) {
    links[title] = fill(url, cell);
  }
  const queries = board.panels.flatMap((each) => each.targets ?? []).map((each) => fill(each.expr));
  return { figures: figures(board, samples), links, queries };
}

exports.render = async (request) => {
  // It stands for Prometheus, and answers `label_values` with the values given for that label.
  const metricFindQuery = async (query) => request.labels[query.match(/(\w+)\)$/)[1]].map((text) => ({ text }));
  setDataSourceSrv({ get: async () => ({ metricFindQuery, getRef: () => ({}) }) });
  setRunRequest(() => of({ series: [toDataFrame([])] }));
  const shown = {};
  for (const [name, board] of Object.entries(request.boards)) shown[name] = await rendered(board, request);
  return shown;
};
