// Reads [{panel, frames}] from standard input, and prints each table's cells as Grafana's library formats them.
const { JSDOM } = require("jsdom");
const { window } = new JSDOM("", { url: "http://localhost/" });
Object.assign(globalThis, { window, document: window.document, localStorage: window.localStorage });
globalThis.navigator ??= window.navigator; // Node has its own from version 21.
const grafana = require("@grafana/data");
const { lastValueFrom } = require("rxjs");

// Grafana's application registers these, and fills in the variables of links. The library does the rest.
const property = (id, process) => ({ id, path: id, name: id, process, shouldApply: () => true });
const properties = new grafana.FieldConfigOptionsRegistry(() => [
  property("unit", grafana.stringOverrideProcessor),
  property("links", grafana.dataLinksOverrideProcessor),
]);
grafana.standardTransformersRegistry.setInit(() =>
  Object.values(grafana.standardTransformers)
    .filter((one, place, all) => all.findIndex((other) => other.id === one.id) === place)
    .map((one) => ({ id: one.id, name: one.name, transformation: async () => one })),
);

function replaceVariables(text, variables) {
  const { frame, field, rowIndex } = variables.__dataContext.value;
  const shown = (own) => grafana.formattedValueToString(own.display(own.values[rowIndex]));
  return text.replace(/\$\{([\w.]+)(:percentencode)?\}/g, (_, name, isEncoded) => {
    const other = frame.fields.find((own) => name === `__data.fields.${own.name}`);
    const values = { __url_time_range: "from=now-1h", "__value.raw": field.values[rowIndex], "__value.text": shown(field) };
    const value = other ? shown(other) : values[name];
    return isEncoded ? encodeURIComponent(value) : value;
  });
}

async function show({ panel, frames }) {
  const steps = grafana.transformDataFrame(panel.transformations ?? [], frames.map(grafana.toDataFrame));
  const options = { fieldConfig: panel.fieldConfig, theme: grafana.createTheme(), fieldConfigRegistry: properties };
  const [table] = grafana.applyFieldOverrides({ data: await lastValueFrom(steps), replaceVariables, ...options });
  const cell = (field, row) => ({
    text: grafana.formattedValueToString(field.display(field.values[row])),
    links: field.getLinks({ valueRowIndex: row }).map((link) => link.href),
  });
  return Array.from({ length: table.length }, (_, row) =>
    Object.fromEntries(table.fields.map((field) => [grafana.getFieldDisplayName(field, table), cell(field, row)])),
  );
}

Promise.all(JSON.parse(require("fs").readFileSync(0, "utf8")).map(show)).then((tables) => {
  process.stdout.write(JSON.stringify(tables), () => process.exit(0));
});
