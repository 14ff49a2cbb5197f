import { post } from "../api.js";
import { lineChart } from "../charts.js";
import { action, actions, card, errorLine, h, note, show, tiles } from "../dom.js";
import { bytes, number, sum } from "../format.js";
import { live, read, value, watch } from "../live.js";

export function memoryView({ signal }) {
  const [errors, totals, outcome] = [errorLine(), h("div"), h("p", { role: "status" })];
  const [chart, draw] = lineChart(
    "The server's memory over time",
    (seconds) => (seconds ? `${seconds} s` : "now"),
    bytes,
  );

  watch(signal, () => {
    const names = [...new Set(live.models.map((row) => row.name))];
    show(
      totals,
      tiles([
        ["Server memory", bytes(value("resident_bytes"))],
        ["Loaded weights", bytes(sum(names, (name) => value("weights_bytes", name) ?? 0))],
        ["Shrinks", number(value("shrinks_total"))],
        ["Given back", bytes(value("shrink_released_bytes_total"))],
      ]),
    );
    const age = (reading) => (reading.time - live.history.at(-1).time) / 1000;
    const point = (reading) => [age(reading), value("resident_bytes", "", reading)];
    const shrinks = (reading) => value("shrinks_total", "", reading);
    const shrunk = live.history.filter(
      (reading, index) => index && shrinks(reading) > shrinks(live.history[index - 1]),
    );
    draw({
      series: [
        live.history.flatMap((reading) => (reading.followsAGap ? [[0, null], point(reading)] : [point(reading)])),
      ],
      marks: shrunk.map((reading) => [age(reading), "shrink"]),
      from: Math.min(-30, age(live.history[0])),
      to: 0,
    });
  });

  async function shrink() {
    const { released_bytes, resident_bytes_before: before, resident_bytes_after: after } = await post("shrink");
    show(outcome, `Released ${bytes(released_bytes)}: from ${bytes(before)} to ${bytes(after)}.`);
    await read();
  }

  return [
    h("h1", {}, "Memory"),
    totals,
    card(
      null,
      actions(
        h("h2", {}, "The server and its workers"),
        outcome,
        action("Shrink", errors, shrink, { class: "primary" }),
      ),
      errors,
      chart,
      note("Shrinking frees scratch memory and idle clones. Models stay ready."),
    ),
  ];
}
