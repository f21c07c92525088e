// Joins a snapshot's processes and pools into the rows of one table.

import { migPlace, ownerName, poolName, shortUuid } from "./format.js";

function poolRow(pool) {
  return {
    name: poolName(pool.name, pool.within),
    memory: pool.reserved_bytes,
    live: pool.used_bytes,
    cached: pool.reserved_bytes - pool.used_bytes,
    peak: pool.used_peak_bytes,
  };
}

function processRow(process, holding) {
  return {
    gpu: holding.gpu,
    uuid: holding.mig_uuid ?? holding.uuid,
    pid: process.pid,
    name: process.name,
    owner: ownerName(process.owner),
    memory: holding.memory_bytes,
    live: holding.pool_used_bytes,
    cached: holding.pool_cached_bytes,
    outside: holding.outside_pools_bytes,
    peak: holding.peak_bytes,
    busy: holding.utilization_ratio,
    rss: process.host_rss_bytes,
    pools: [],
  };
}

function clientRow(client, pools) {
  const counted = pools.filter((pool) => !pool.within).map(poolRow);
  const total = (figure) =>
    counted.length ? counted.reduce((sum, pool) => sum + pool[figure], 0) : undefined;
  return {
    gpu: pools[0].gpu,
    uuid: pools[0].uuid,
    pid: client.pid,
    name: client.name,
    owner: ownerName(client.owner),
    live: total("live"),
    cached: total("cached"),
    pools: pools.map(poolRow),
  };
}

/** A row for each process on each GPU, and for a client's pools where the driver lists no process for them. */
export function rowsOf({ gpus, processes, clients }) {
  const rows = processes.flatMap((process) => process.gpus.map((holding) => processRow(process, holding)));
  // Where the daemon has counted no pools, a client with that PID is not that process.
  const withPools = new Map(
    rows.filter((row) => row.live !== undefined).map((row) => [`${row.pid} ${row.gpu}`, row]),
  );
  for (const client of clients) {
    const apart = new Map();
    for (const pool of client.pools) {
      const row = withPools.get(`${client.pid} ${pool.gpu}`);
      if (row) row.pools.push(poolRow(pool));
      else apart.set(pool.uuid, [...(apart.get(pool.uuid) ?? []), pool]);
    }
    for (const pools of apart.values()) rows.push(clientRow(client, pools));
  }
  const migPlaces = new Map(gpus.flatMap((gpu) => gpu.mig.map(({ uuid }, i) => [uuid, migPlace(gpu, i)])));
  for (const row of rows)
    row.place = migPlaces.get(row.uuid) ?? row.gpu ?? (row.uuid ? shortUuid(row.uuid) : "host");
  return rows;
}
