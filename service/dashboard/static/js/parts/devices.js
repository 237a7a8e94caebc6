// What the pages need to know of the devices that /v1/devices lists.

import { isCpu } from "./labels.js";

export const listDevices = async (api) => (await api.get("devices")).devices;

/** The device that an id or a short name stands for, or the default one for no name. */
export const deviceNamed = (devices, name) => devices.find((it) => (name ? it.id === name || it.name === name : it.default));

export function deviceOptions(devices) {
  const state = (it) => (it.attached ? (isCpu(it.id) ? " (not a GPU)" : "") : it.backend ? " (away)" : " (imported)");
  return devices.map((it) => [it.id, it.id + state(it)]);
}

/** Why a find cannot measure on the device now, if it cannot. */
export function whyNotAttached(devices, name) {
  if (deviceNamed(devices, name)?.attached) return null;
  return `No worker has ${name ?? "a device"}. Start hipfind worker on a machine with one.`;
}

/** Why a job would be refused. One for a device whose workers are away waits for them. */
export const whyNoJob = (devices, name) => (deviceNamed(devices, name)?.backend ? null : whyNotAttached(devices, name));
