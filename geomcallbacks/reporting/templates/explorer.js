// The explorer: draws the chosen lines, reads them at a step, and saves them as CSV.
(async () => {
  "use strict";

  const MOST_LINES = 150;
  const PANEL_HEIGHT = 250;
  const DASHES = ["solid", "dash", "dot", "dashdot"];
  const FACETS = ["metric", "group", "layer", "run"];

  const root = document.getElementById("explorer");
  const part = (name) => root.querySelector(`[data-part="${name}"]`);
  const chart = part("chart");
  const data = await unpack(document.getElementById("explorer-data").textContent);
  const titles = new Map(data.titles);
  const lines = data.runs.flatMap(({ name, lines, events }) =>
    lines.map((line) => ({ ...line, run: name, events })),
  );
  const names = Object.fromEntries(
    FACETS.map((facet) => [facet, [...new Set(lines.map((line) => line[facet]))].filter(Boolean)]),
  );
  const chosen = firstChoice();

  async function unpack(packed) {
    const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
    const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return new Response(stream).json();
  }

  function firstChoice() {
    const metrics = data.first.length ? data.first : names.metric.slice(0, 1);
    const group = lines.find((line) => line.metric === metrics[0])?.group;
    return {
      metric: new Set(metrics),
      group: new Set([group, "train"]),
      layer: new Set(names.layer),
      run: new Set(names.run),
    };
  }

  // A line without a group or a layer isn't chosen by one.
  function chosenLines() {
    return lines.filter((line) => FACETS.every((f) => !line[f] || chosen[f].has(line[f])));
  }

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function fillChoices(facet) {
    const box = part(facet);
    const filter = box.querySelector("input[type=search]");
    const rows = names[facet].map((name) => {
      const input = element("input", { type: "checkbox", checked: chosen[facet].has(name) });
      input.onchange = () => choose([row], input.checked);
      const text = facet === "metric" ? titles.get(name) : name;
      const row = { name, input, label: element("label", { title: name }, input, text) };
      box.querySelector(".options").append(row.label);
      return row;
    });
    function choose(some, isOn) {
      for (const { name, input } of some) {
        input.checked = isOn;
        chosen[facet][isOn ? "add" : "delete"](name);
      }
      draw();
    }
    filter.oninput = () => {
      for (const { name, label } of rows) {
        label.hidden = !`${name} ${label.textContent}`.toLowerCase().includes(filter.value.toLowerCase());
      }
    };
    const [all, none] = box.querySelectorAll("button");
    all.onclick = () => choose(rows.filter((row) => !row.label.hidden), true);
    none.onclick = () => choose(rows, false);
    box.hidden = rows.length < (facet === "run" ? 2 : 1);
  }

  // Plotly reads tags and entities in any text.
  function plain(text) {
    return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  }

  function wrapped(text) {
    return (text.match(/.{1,70}(\s|$)|\S+/gu) ?? []).map(plain).join("<br>");
  }

  function labelOf(line) {
    const run = names.run.length > 1 ? line.run : "";
    return [run, line.group, line.layer].filter(Boolean).join(" · ") || titles.get(line.metric);
  }

  function pointOf(line, index) {
    return {
      step: line.steps[index],
      value: line.values[index],
      error: line.errors?.[index] ?? null,
      note: line.notes?.[index] ?? "",
    };
  }

  // A value that was computed in float32 needs no more digits than tell it from its neighbours.
  function shortest(value) {
    const roundings = [6, 7, 8, 9].map((digits) => Number(value.toPrecision(digits)));
    return roundings.find((rounded) => Math.fround(rounded) === value) ?? value;
  }

  function readingOf(line, index) {
    const point = pointOf(line, index);
    for (const field of ["value", "error"]) point[field] &&= shortest(point[field]);
    return point;
  }

  function tipOf(line, index) {
    const { step, value, error, note } = readingOf(line, index);
    const reading = `step ${step.toLocaleString("en")}: ${value}${error === null ? "" : ` ± ${error}`}`;
    return [plain(labelOf(line)), reading, wrapped(note)].filter(Boolean).join("<br>");
  }

  function nearest(line, step) {
    const away = (index) => Math.abs(line.steps[index] - step);
    return line.steps.reduce((best, _, index) => (away(index) < away(best) ? index : best), 0);
  }

  function lineTrace(line, color, dash) {
    const isDoubted = (_, index) => line.notes?.[index];
    return {
      x: line.steps,
      y: line.values,
      error_y: { array: line.errors ?? [], visible: Boolean(line.errors), thickness: 1, width: 0 },
      hovertext: line.steps.map((_, index) => tipOf(line, index)),
      mode: line.steps.length > 400 && !line.notes ? "lines" : "lines+markers",
      line: { color, dash, width: 1.6 },
      marker: {
        size: 5,
        color: line.notes ? line.steps.map((...at) => (isDoubted(...at) ? "white" : color)) : color,
        line: { color, width: 1 },
      },
    };
  }

  // A mark stands at its event's step, just above the nearest value.
  function eventTrace(line, color) {
    const events = line.events.filter(({ group }) => !line.group || (group ?? line.group) === line.group);
    const known = { steps: line.steps.filter((_, index) => line.values[index] !== null) };
    const values = line.values.filter((value) => value !== null);
    return {
      x: events.map((event) => event.step),
      y: events.map((event) => values[nearest(known, event.step)]),
      text: events.map((event) => event.glyph),
      mode: "text",
      textposition: "top center",
      textfont: { color, size: 15 },
      cliponaxis: false,
      showlegend: false,
      hoverinfo: "skip",
      events,
    };
  }

  // The hover of the value that a mark stands on also tells of the event.
  function tell(trace, line, events) {
    for (const event of events) trace.hovertext[nearest(line, event.step)] += `<br><b>${wrapped(event.text)}</b>`;
  }

  function tracesOf(drawn, panels) {
    const labels = [...new Set(drawn.map(labelOf))];
    const inLegend = new Set();
    const marked = new Set();
    return drawn.flatMap((line) => {
      const label = labelOf(line);
      const index = labels.indexOf(label);
      const color = data.colors[index % data.colors.length];
      const dash = DASHES[Math.floor(index / data.colors.length) % DASHES.length];
      const common = { name: plain(label), legendgroup: `${index}`, yaxis: `y${panels.get(line.metric)}` };
      const trace = { ...common, ...lineTrace(line, color, dash), hoverinfo: "text" };
      trace.showlegend = !inLegend.has(label);
      inLegend.add(label);
      const place = JSON.stringify([line.run, line.metric, line.group]);
      if (!part("events").checked || marked.has(place)) return [trace];
      marked.add(place);
      const { events, ...marks } = eventTrace(line, color);
      tell(trace, line, events);
      return [trace, { ...common, ...marks }];
    });
  }

  function layoutOf(panels) {
    const scale = (name) => (part(name).checked ? "log" : "linear");
    const layout = {
      height: PANEL_HEIGHT * Math.max(1, panels.size) + 70,
      margin: { t: 30, r: 10, b: 45, l: 70 },
      font: { family: "system-ui, Arial, sans-serif", size: 12 },
      hovermode: "closest",
      hoverlabel: { bgcolor: "white", align: "left" },
      showlegend: true,
      uirevision: scale("log-steps"), // the zoom outlasts a change of lines
      xaxis: { title: { text: "step" }, type: scale("log-steps"), anchor: `y${panels.size > 1 ? panels.size : ""}` },
    };
    for (const [metric, number] of panels) {
      const top = 1 - ((number || 1) - 1) / panels.size;
      layout[`yaxis${number}`] = {
        title: { text: plain(titles.get(metric)) },
        type: scale("log-values"),
        domain: [Math.max(0, top - 0.92 / panels.size), top],
        uirevision: `${metric} ${scale("log-values")}`,
      };
    }
    return layout;
  }

  async function draw() {
    const all = chosenLines();
    const drawn = all.slice(0, MOST_LINES);
    const metrics = [...new Set(drawn.map((line) => line.metric))];
    const panels = new Map(metrics.map((metric, index) => [metric, index ? index + 1 : ""]));
    part("status").textContent = !all.length
      ? "Nothing was recorded for this choice. Choose another metric, group or layer."
      : all.length > drawn.length
        ? `The first ${drawn.length} of ${all.length} lines are drawn. The CSV has them all.`
        : "";
    read();
    await Plotly.react(chart, tracesOf(drawn, panels), layoutOf(panels), {
      responsive: true,
      displaylogo: false,
      displayModeBar: true,
      modeBarButtons: [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "autoScale2d", "toImage"]],
    });
  }

  function read() {
    const wanted = part("step").valueAsNumber;
    const some = Number.isNaN(wanted) ? [] : chosenLines().slice(0, MOST_LINES);
    const rows = some.filter((line) => line.steps.length).map((line) => {
      const { step, value, error, note } = readingOf(line, nearest(line, wanted));
      const cells = [titles.get(line.metric), labelOf(line), step, value ?? "missing", error ?? "", note];
      return element("tr", {}, ...cells.map((cell) => element("td", {}, `${cell}`)));
    });
    part("values").tBodies[0].replaceChildren(...rows);
    part("values").hidden = !rows.length;
  }

  // A spreadsheet would run text that starts like a formula.
  function csvCell(cell) {
    if (typeof cell !== "string") return cell ?? "";
    return `"${cell.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;
  }

  function save() {
    const rows = chosenLines().flatMap((line) =>
      line.steps.map((_, index) => [line.run, line.metric, line.group, line.layer, ...Object.values(pointOf(line, index))]),
    );
    const header = ["run", "metric", "group", "layer", "step", "value", "stderr", "note"];
    const text = [header, ...rows].map((row) => `${row.map(csvCell).join(",")}\r\n`);
    // Excel takes the file for UTF-8 only after this mark.
    const href = URL.createObjectURL(new Blob(["\ufeff", ...text], { type: "text/csv" }));
    element("a", { href, download: "geometry.csv" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  FACETS.forEach(fillChoices);
  for (const name of ["log-steps", "log-values", "events"]) part(name).onchange = draw;
  part("step").oninput = read;
  part("save").onclick = save;
  root.hidden = false;
  await draw();
  chart.on("plotly_click", ({ points }) => {
    part("step").value = points[0].x;
    read();
  });
})();
