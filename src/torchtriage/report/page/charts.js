"use strict";

const MIB = 2 ** 20;
const HEIGHT = 320;

// Looked up at each drawing, so that a chart follows a change between light and dark.
const colour = (name) => () => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function chart(figure, xLabel, xs, lines, hooks = {}) {
  const highest = Math.max(...lines.flatMap((line) => line.bytes));
  const [unit, unitBytes] = highest < 1024 * MIB ? ["MiB", MIB] : ["GiB", 1024 * MIB];
  const axis = (label) => ({
    label,
    stroke: colour("faint"),
    grid: { stroke: colour("rule"), width: 1 },
    ticks: { show: false },
  });
  const series = lines.map(({ bytes, ...style }) => ({
    width: 1.5,
    spanGaps: true,
    points: { show: false },
    value: (_, amount) => (amount == null ? "" : `${amount.toFixed(2)} ${unit}`),
    ...style,
  }));
  const plot = new uPlot(
    {
      width: figure.clientWidth,
      height: HEIGHT,
      scales: { x: { time: false }, y: { range: [0, (1.12 * highest) / unitBytes] } },
      axes: [axis(xLabel), axis(unit)],
      series: [{ label: xLabel }, ...series],
      hooks: {
        setScale: [({ scales }) => (figure.dataset.range = [scales.x.min, scales.x.max])],
        ...hooks,
      },
    },
    [xs, ...lines.map((line) => line.bytes.map((bytes) => bytes && bytes / unitBytes))],
    figure,
  );
  addEventListener("resize", () => plot.setSize({ width: figure.clientWidth, height: HEIGHT }));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
  return plot;
}

function level(label, bytes, xs, dash) {
  return { label, stroke: colour("fault"), dash, bytes: xs.map(() => bytes) };
}

function drawPhases(plot, phases) {
  const { ctx, bbox } = plot;
  const padding = 4 * devicePixelRatio;
  ctx.save();
  ctx.font = `${11 * devicePixelRatio}px system-ui, sans-serif`;
  ctx.textAlign = "left";
  ctx.textBaseline = "top";
  phases.forEach(({ name, start, end }, index) => {
    const left = Math.max(plot.valToPos(start, "x", true), bbox.left);
    const width = Math.min(plot.valToPos(end, "x", true), bbox.left + bbox.width) - left;
    if (width < 1) return;
    ctx.fillStyle = colour(index % 2 ? "paper" : "panel")();
    ctx.fillRect(left, bbox.top, width, bbox.height);
    ctx.fillStyle = colour("faint")();
    if (ctx.measureText(name).width + padding < width) {
      ctx.fillText(name, left + padding / 2, bbox.top + padding);
    }
  });
  ctx.restore();
}

function drawTimeline(figure) {
  const { timeline, capacity_bytes, context_bytes } = JSON.parse(figure.dataset.card);
  const xs = [...timeline.positions];
  const measured = { min: xs[0], max: xs.at(-1) };
  const leak = timeline.axis === "step" && timeline.projection;
  if (leak && leak.full_at_step > measured.max) xs.push(leak.full_at_step);

  const sampled = (label, name, bytes) => ({
    label,
    stroke: colour(name),
    bytes: bytes.length ? xs.map((_, index) => bytes[index] ?? null) : [],
  });
  const lines = [
    sampled("whole card", "outside", timeline.used_bytes),
    sampled("reserved", "cache", timeline.reserved_bytes),
    sampled("tensors", "tensors", timeline.allocated_bytes),
    level("capacity", capacity_bytes, xs),
  ].filter((line) => line.bytes.length);
  if (context_bytes) lines.push(level("less the context", capacity_bytes - context_bytes, xs, [3, 4]));
  if (leak) {
    const from = Math.min(leak.step, measured.max);
    const at = (step) => leak.bytes_at_step + (step - leak.step) * leak.growth_bytes_per_step;
    const bytes = xs.map((step) => (step < from ? null : at(step)));
    lines.push({ label: "projected leak", stroke: colour("inconclusive"), dash: [8, 5], bytes });
  }

  const plot = chart(figure, timeline.axis, xs, lines, {
    drawClear: [(drawn) => drawPhases(drawn, timeline.phases)],
  });
  const views = { measured, projected: { min: xs[0], max: xs.at(-1) } };
  for (const button of figure.querySelectorAll("button")) {
    button.addEventListener("click", () => plot.setScale("x", views[button.dataset.view]));
  }
}

function drawBatches(figure) {
  const search = JSON.parse(figure.dataset.search);
  const trials = search.trials.sort((one, other) => one.batch - other.batch);
  // The empty ends keep the first and the last point off the frame.
  const xs = [0, ...trials.map((trial) => trial.batch), 1.05 * (trials.at(-1)?.batch ?? 1)];
  const line = (label, name, bytesOf, width) => ({
    label,
    width,
    stroke: colour(name),
    points: { show: true, size: 8, fill: colour(name) },
    bytes: [null, ...trials.map(bytesOf), null],
  });
  // A trial that the card stopped has no figures: it is drawn where it met the limit.
  const beyond = (trial) => (trial.fits ? null : (trial.needed_bytes ?? search.capacity_bytes));
  chart(figure, "batch", xs, [
    line("tensors", "tensors", (trial) => trial.allocated_bytes, 1.5),
    line("with cache and context", "cache", (trial) => (trial.fits ? trial.needed_bytes : null), 0),
    line("does not fit", "inconclusive", beyond, 0),
    level("capacity", search.capacity_bytes, xs),
  ]);
}

document.querySelectorAll("[data-card]").forEach(drawTimeline);
document.querySelectorAll("[data-search]").forEach(drawBatches);
